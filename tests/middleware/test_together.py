"""Where the pieces meet."""

from pathlib import Path

import pytest

from bide import Agent, Message, Middleware, Runner, ToolCall
from bide.middleware import Budget, Price, Reduce, Shell, Skills, StateBackend, Summarize
from bide.prebuilt import DeepAgent
from bide.testing import ScriptedModel
from tests.mock_openai import MockOpenAI
from tests.support import requests_of, results_seen, scripted


def skills(folder: Path, field: str, **options) -> Skills:
    (folder / "audit").mkdir()
    (folder / "audit" / "SKILL.md").write_text(f"---\nname: audit\ndescription: Audits.\n{field}\n---\nLook.")
    return Skills(folder, **options)


async def run(agent: Agent):
    async with Runner(agent, store="memory") as runner:
        return await runner.run("Go.")


async def test_a_deep_agent_with_files_and_a_shell_can_fork_a_skill(tmp_path):
    model = ScriptedModel(ToolCall("skill", {"skill": "audit"}), ToolCall("ls"), "Fine.", "Done.")
    middleware = [skills(tmp_path, "context: fork")]
    agent = DeepAgent("deep", model=model, backend=StateBackend(), shell=Shell(tmp_path), middleware=middleware)
    assert (await run(agent)).output == "Done." and results_seen(agent) == ["Fine."]
    assert {each.name for each in model.requests[1].tools} == {each.name for each in model.requests[0].tools}
    assert list(agent.copy(tools=list(agent.tools.values())).tools) == ["write_todos", "task"]


@pytest.mark.parametrize("chooser", ["skill", "hook"])
async def test_a_model_that_was_chosen_by_name_is_priced_and_writes_summaries(tmp_path, chooser):
    with MockOpenAI() as server:
        server.add("The summary.", "Done.")
        name = f"{server.url}#small"

        def choose(ctx, request):
            return request.replace(model=name) if chooser == "hook" and len(request.messages) > 1 else None

        middleware = [
            skills(tmp_path, "model: small" if chooser == "skill" else "", models={"small": name}),
            Middleware(before_model=choose),
            Summarize(max_messages=2),
            Budget(cost=1, prices={"small": Price(1, 1), "ScriptedModel": Price(0, 0)}, per="app"),
        ]
        result = await run(scripted(ToolCall("skill", {"skill": "audit"}), middleware=middleware))
    assert (result.output, result.state["app:budget:total"]["cost"]) == ("Done.", 30e-6)


async def test_an_observer_sees_where_a_summary_is_asked_for():
    steps = []
    with MockOpenAI() as server:
        server.add("The summary.")
        middleware = [Middleware(observe=steps.append), Summarize(f"{server.url}#small", max_messages=2)]
        await run(scripted(ToolCall("missing"), "Done.", middleware=middleware))
    assert [step.destination.host for step in steps if step.kind == "model"][1] == "127.0.0.1"


async def test_reduce_does_not_count_what_a_summary_has_replaced():
    def fetch() -> str:
        return "x" * 100

    def characters(request) -> int:
        return sum(len(message.text) for message in request.messages)

    replies = [Message.assistant("y" * 2000, ToolCall("fetch")), *[ToolCall("fetch")] * 3, "Done."]
    middleware = [
        Reduce(max_tokens=1000, counter=characters),
        Summarize(ScriptedModel("The summary."), max_tokens=1500, counter=characters),
    ]
    agent = scripted(*replies, tools=[fetch], middleware=middleware)
    await run(agent)
    assert "The summary." in requests_of(agent)[-1].messages[0].text
    assert results_seen(agent) == ["x" * 100] * 3
