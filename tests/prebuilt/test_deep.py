import asyncio

import pytest
from pydantic import BaseModel

from bide import Approve, Middleware, Runner, Settings, ToolCall, UsageError
from bide.middleware import Shell, StateBackend
from bide.prebuilt import DeepAgent, DeepPrompts, Supervisor
from bide.testing import ScriptedModel
from tests.prebuilt.support import WORK, Stop, every_stop
from tests.support import requests_of, results_seen, scripted
from tests.teams import Bank, asked, resume, run, seen, soon, transfer


class Order(BaseModel):
    number: int


def deep(*replies, **options):
    return DeepAgent("deep", model=ScriptedModel(*replies), **options)


def helper(*replies, name="helper", **options):
    return scripted(*replies, name=name, description="Helps.", **options)


def task(kind="general-purpose", description="Look."):
    return ToolCall("task", {"subagent_type": kind, "description": description})


def todos(*contents, status="pending"):
    return [{"content": content, "activeForm": f"{content}ing", "status": status} for content in contents]


def write(items):
    return ToolCall("write_todos", {"todos": items})


def offered(agent, request=0):
    return [spec.name for spec in requests_of(agent)[request].tools]


@pytest.mark.parametrize(
    ("options", "names"),
    [
        ({}, ["write_todos", "task"]),
        ({"write_todos": False}, ["task"]),
        ({"task": False}, ["write_todos"]),
        ({"general_purpose": False}, ["write_todos"]),
    ],
)
async def test_it_has_a_default_instruction_and_two_tools_that_can_be_turned_off(options, names):
    await run(agent := deep("Hi.", **options))
    assert (offered(agent), requests_of(agent)[0].instruction) == (names, DeepPrompts().instruction)


async def test_write_todos_replaces_the_list_and_refuses_a_wrong_one():
    done = todos("test", status="completed")
    agent = deep(write(todos("read", "test")), write(done), write(todos("x", status="later")), "Done.")
    assert (await run(agent)).state == {"todos:deep": done}
    assert "status" in results_seen(agent)[-1]


async def test_a_sub_agent_sees_only_the_description_and_only_its_answer_comes_back():
    sub = helper("Found.", instruction="Help.")
    agent = deep(task("helper"), "Done.", task_agents=[sub])
    await run(agent)
    assert (seen(sub), seen(agent)) == (["Look."], ["go", "", "Found."])
    assert "\n- helper: Helps.\n- general-purpose: " in requests_of(agent)[0].tools[-1].description


async def test_several_tasks_run_at_once():
    both = asyncio.Barrier(2)

    async def meet(request):
        await soon(both.wait())
        return request.messages[-1].text.upper()

    agent = deep([task(description="a"), task(description="b")], meet, meet, "Done.")
    await run(agent)
    assert results_seen(agent) == ["A", "B"]


async def test_the_general_purpose_agent_is_like_its_parent_without_task_and_with_a_list_of_its_own():
    def look() -> str:
        return "seen"

    calls = []
    agent = deep(
        [write(todos("parent")), task()],
        [write(todos("child")), ToolCall("look")],
        "Plain text.",
        '{"number": 1}',
        instruction="Mine.",
        tools=[look],
        middleware=[Middleware(before_tool=lambda ctx, call: calls.append((ctx.agent.name, call.name)))],
        settings=Settings(temperature=0.5, tool_choice="task"),
        output_type=Order,
    )
    result = await run(agent)
    inner = requests_of(agent)[1]
    assert (inner.instruction, inner.settings) == ("Mine.", Settings(temperature=0.5))
    assert offered(agent, 1) == ["look", "write_todos"] and ("general-purpose", "look") in calls
    assert (result.output, result.state["todos:deep"]) == (Order(number=1), todos("parent"))


async def test_a_copy_changes_the_general_purpose_agent_too():
    agent = deep(backend=StateBackend()).copy(model=ScriptedModel(task(), "Inner.", "Done."), middleware=[])
    assert (await run(agent)).output == "Done." and "read_file" in offered(agent, 1)


async def test_an_unknown_type_or_an_unfit_description_is_an_error_result():
    calls = [task("nobody"), task("helper", "order 7"), task("helper", '{"number": 7}')]
    agent = deep(calls, "Done.", task_agents=[helper('{"number": 8}', input_type=Order, output_type=Order)])
    assert (await run(agent)).output == "Done."
    unknown, unfit, answer = [message.tool_results[0] for message in requests_of(agent)[-1].messages[-3:]]
    assert unknown.is_error and "['helper', 'general-purpose']" in unknown.text
    assert unfit.is_error and "doesn't fit Order" in unfit.text and answer.text == '{"number":8}'


async def test_it_shares_its_files_with_its_sub_agent_whose_commands_need_approval(store, tmp_path):
    agent = deep(
        task(),
        [
            ToolCall("write_file", {"file_path": "a.md", "content": "noted"}),
            ToolCall("execute", {"command": "echo hi"}),
        ],
        lambda request: request.messages[-1].text,
        ToolCall("read_file", {"file_path": "a.md"}),
        "Done.",
        backend=StateBackend(),
        shell=Shell(tmp_path),
    )
    paused = await run(agent, store)
    assert paused.interrupts[0].path == ("deep", "general-purpose")
    assert (await resume(agent, store, paused, Approve())).output == "Done."
    printed, read = results_seen(agent)
    assert "hi" in printed and "noted" in read


async def test_the_runner_knows_its_sub_agents():
    closed = []
    sub = helper("Found.", middleware=[Middleware(close=lambda: closed.append(True))])
    async with Runner(deep(task("helper"), "Done.", task_agents=[sub]), store="memory") as runner:
        await runner.run("go", settings={"helper": Settings(seed=1), "general-purpose": Settings(seed=2)})
    assert (requests_of(sub)[0].settings.seed, closed) == (1, [True])


async def test_it_can_lead_and_be_a_worker():
    boss = DeepAgent("boss", model=ScriptedModel(transfer("deep"), "Over."))
    assert (await run(Supervisor("team", boss, [worker := deep(task(), "Inner.", "Done.")]))).output == "Over."
    assert offered(worker) == ["write_todos", "task"]


async def test_tasks_that_pause_together_are_answered_one_by_one(store):
    bank = Bank()
    payers = [bank.payer(name, amount, description="Pays.") for name, amount in [("a", 1), ("b", 2)]]
    agent = deep([task("a"), task("b")], "Done.", task_agents=payers)
    half = await resume(agent, store, await run(agent, store), Approve())
    assert (half.status, bank.paid) == ("paused", [1])
    assert (await resume(agent, store, half, Approve())).output == "Done."
    assert (bank.paid, asked(agent, *payers)) == ([1, 2], [2, 2, 2])


@every_stop
async def test_a_stop_in_a_sub_agent_resumes_there(store, how):
    stop, quick = Stop(how), helper("Quick.")
    replies = [write(todos("a")), task("helper")], task(), WORK, "Worked.", "Done."
    agent = deep(*replies, tools=[stop.work], tool_errors="raise", task_agents=[quick])
    result = await stop.and_resume(agent, store)
    assert (result.output, result.state["todos:deep"], asked(agent, quick)) == ("Done.", todos("a"), [5, 1])
    assert results_seen(agent)[1:] == ["Quick.", "Worked."]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"task_agents": [scripted()]}, "with a description"),
        ({"backend": "."}, "such as LocalBackend"),
        ({"shell": True}, "such as Shell"),
        ({"task_agents": helper()}, "must be lists"),
        ({"task_agents": [helper(name="general-purpose")]}, "general_purpose=False"),
        ({"task_agents": [helper()], "task": False}, "no way to run them"),
    ],
)
def test_mistakes_are_refused_when_it_is_built(options, message):
    with pytest.raises(UsageError, match=message):
        deep(**options)
