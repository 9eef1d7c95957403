import json
from dataclasses import dataclass

import pytest
from pydantic import BaseModel

from bide import Image, InvalidOutput, Runner, ToolCall, TooManyTurns, UsageError
from bide.prebuilt import Plan, PlanExecute, PlanPrompts, Supervisor
from bide.testing import ScriptedModel
from tests.prebuilt.support import WORK, Stop, every_stop
from tests.support import custom, requests_of, results_seen, scripted
from tests.teams import asked, run, said, seen, transfer


def planned(*steps):
    return json.dumps({"steps": steps})


def plan(*steps):
    return ToolCall("plan", {"steps": list(steps)})


def respond(text="Done."):
    return ToolCall("respond", {"response": text})


def build(planner, executor, replanner, **options):
    """Each role's replies. Returns the agent and its three roles."""
    roles = {"planner": planner, "executor": executor, "replanner": replanner}
    models = {role: ScriptedModel(*given) if isinstance(given, list) else given for role, given in roles.items()}
    agent = PlanExecute("trip", **models, **options)
    return agent, *agent.sub_agents


async def test_it_plans_then_carries_out_first_steps_until_the_replanner_responds():
    def search() -> str:
        return "9:00"

    agent, _, executor, replanner = build(
        [planned("find", "book")], [ToolCall("search"), "At 9.", "Paid."], [plan("pay"), respond()], tools=[search]
    )
    result = await run(agent, input="To {Rome}")
    done = [{"step": "find", "result": "At 9."}, {"step": "pay", "result": "Paid."}]
    assert (result.output, result.state) == ("Done.", {"plan": {"steps": []}, "executed_steps": done})
    assert seen(executor) == [
        f'Goal: To {{Rome}}\n\nPlan: {{"steps": ["pay"]}}\n\nDone so far: {json.dumps(done[:1])}\n\n'
        "Now carry out only this step: pay"
    ]
    [prompt], request = seen(replanner), requests_of(replanner)[-1]
    assert prompt.endswith(json.dumps(done)) and executor.max_turns == 20
    assert ([spec.name for spec in request.tools], request.settings.tool_choice) == (["plan", "respond"], "required")


async def test_one_model_can_play_all_roles():
    model = ScriptedModel(planned("a"), "Did a.", respond())
    assert (await run(PlanExecute("trip", model=model))).output == "Done."


async def test_a_plan_without_steps_is_corrected():
    agent, planner, _, replanner = build([planned(), "First, a.", planned("a")], ["Did a."], [plan(), respond()])
    assert (await run(agent)).output == "Done."
    assert asked(planner) == [3] and "steps" in results_seen(replanner)[0]


@pytest.mark.parametrize("reply", ["All done.", ToolCall("search"), [plan("b"), respond("Hasty.")]])
async def test_any_other_reply_of_the_replanner_is_an_error_and_a_resume_asks_again(store, reply):
    agent, *roles = build([planned("a")], ["Did a."], [*[reply] * 7, respond()])
    async with Runner(agent, store=store) as runner:
        for attempt in runner.run("go", run_id="r"), runner.resume("r"):
            with pytest.raises(InvalidOutput, match="must call either `plan` or `respond`"):
                await attempt
        assert asked(*roles) == [1, 1, 6]
        assert (await runner.resume("r")).output == "Done."
    assert asked(*roles) == [1, 1, 8] and seen(roles[2])[-1] == PlanPrompts().must_decide


async def test_after_ten_rounds_it_says_that_it_hit_the_limit_and_can_go_on(store):
    agent, *roles = build([planned("a")], ["Tried."] * 11, [*[plan("a")] * 10, respond()])
    async with Runner(agent, store=store) as runner:
        with pytest.raises(TooManyTurns, match="hit its limit: it had no answer after 10 rounds"):
            await runner.run("go", run_id="r")
        assert len((await runner.get("r")).state["executed_steps"]) == 10
    async with Runner(build(*roles, max_rounds=11)[0], store=store) as runner:
        assert (await runner.resume("r")).output == "Done."
    assert asked(*roles) == [1, 11, 11]


@dataclass
class Errand:
    what: str
    minutes: int = 5


class Errands(BaseModel):
    reason: str
    steps: list[Errand]


async def test_the_prompts_and_the_plans_format_can_be_replaced():
    first, second = ({"reason": "r", "steps": [{"what": what}]} for what in "ab")
    agent, planner, executor, replanner = build(
        [json.dumps(first)],
        ["Did a.", "Did b."],
        [ToolCall("plan", {"reason": "r", "steps": []}), ToolCall("plan", second), respond()],
        plan_type=Errands,
        prompts=PlanPrompts(planner="Plan!", execute="Do {step}", replan="Well?"),
    )
    assert (await run(agent)).state["plan"] == {"reason": "r", "steps": []}
    assert requests_of(planner)[0].instruction.startswith("Plan!")
    assert seen(executor) == ['Do {"what": "b", "minutes": 5}'] and seen(replanner) == ["Well?"]
    assert seen(replanner, 1)[-1] == "steps: the list is empty"


async def test_the_three_agents_can_be_replaced():
    class Decision(BaseModel):
        steps: list[str] = []
        response: str | None = None

    async def execute(ctx, input):
        return {"did": ctx.state["plan"]["steps"][0]}

    planner = scripted(planned("a"), name="p", output_type=Plan)
    replanner = scripted(planned("b"), '{"response": "Done."}', name="r", output_type=Decision)
    result = await run(build(planner, custom(execute), replanner)[0])
    assert (result.output, len(seen(replanner))) == ("Done.", 1)
    assert [each["result"] for each in result.state["executed_steps"]] == [{"did": "a"}, {"did": "b"}]


async def test_an_output_that_is_no_plan_is_an_error():
    with pytest.raises(InvalidOutput, match=r"'agent' is no plan.*Let me think"):
        await run(build(scripted("Let me think."), [], [])[0])


async def test_the_next_turn_starts_afresh_and_its_planner_sees_the_conversation_without_the_prompts(store):
    agent, planner, executor, _ = build([planned("a"), planned("b")], ["Did a.", "Did b."], [respond(), respond("B.")])
    await run(agent, store, session_id="s")
    result = await run(agent, store, "Again.", session_id="s")
    assert seen(planner) == ["go", planned("a"), said("trip", "Done."), "Again."]
    assert result.state["executed_steps"] == [{"step": "b", "result": "Did b."}] and len(seen(executor)) == 1


async def test_the_executor_sees_the_goals_media():
    agent, _, executor, _ = build([planned("a")], ["Did a."], [respond()])
    await run(agent, input=["What is it?", image := Image.from_bytes(b"\x89PNG\r\n\x1a\n")])
    message = requests_of(executor)[0].messages[-1]
    assert message.text.startswith("Goal: What is it?\n") and message.media == [image]


async def test_as_a_worker_it_reports_its_plan_and_its_response():
    boss = scripted(transfer("trip"), "Over.", name="lead")
    await run(Supervisor("team", boss, [build([planned("a")], ["Did a."], [respond()])[0]]))
    assert seen(boss)[-2:] == [said("trip_planner", planned("a")), said("trip", "Done.")]


@every_stop
async def test_a_stop_in_a_step_resumes_there(store, how):
    stop = Stop(how)
    executor = scripted("Did a.", WORK, "Did b.", tools=[stop.work], tool_errors="raise")
    agent, *roles = build([planned("a", "b")], executor, [plan("b"), respond()])
    result = await stop.and_resume(agent, store)
    assert (result.output, asked(*roles)) == ("Done.", [1, 3, 2])
    assert [each["result"] for each in result.state["executed_steps"]] == ["Did a.", "Did b."]
    assert seen(executor)[1:] == ["", "worked"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"model": None}, "has no planner"),
        ({"executor": scripted(), "tools": [print]}, "give the tools to that"),
        ({"max_rounds": 0}, "1 or more"),
        ({"plan_type": ScriptedModel}, "can't be a plan_type"),
        ({"plan_type": Errand}, "a list named `steps`"),
        ({"prompts": PlanPrompts(execute="{task}")}, "only goal, plan.*task"),
    ],
)
def test_mistakes_are_refused_when_it_is_built(options, message):
    with pytest.raises(UsageError, match=message):
        PlanExecute("trip", **{"model": ScriptedModel()} | options)
