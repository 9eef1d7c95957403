import pytest

from bide import Context, MissingStateKey, Runner, SequentialAgent, ToolCall, UsageError, tool
from tests.support import answer, requests_of, results_seen, scripted

STATE = {
    "team": "ops",
    "团队": "运维",
    "zero": 0,
    "nothing": None,
    "limits": {"day": [1, True, "元"]},
    "sly": r"{team} {{team}} {absent} \1",
    "HOME": "wrong",
    "user:name": "Ann",
    "app:name": "Shop",
    "temp:name": "Draft",
}


async def sent(instruction, **options) -> str:
    agent = scripted("Done.", instruction=instruction)
    await Runner(agent, store="memory").run("Go", **{"state": STATE, "user_id": "ann", **options})
    return requests_of(agent)[0].instruction


@pytest.mark.parametrize(
    ("written", "filled"),
    [
        ("For {team}, {team?}.", "For ops, ops."),
        ("为{团队}采购", "为运维采购"),
        ("[{absent?}{nothing}{nothing?}]", "[]"),
        ("{zero} {limits}", '0 {"day":[1,true,"元"]}'),
        ("{user:name} {app:name} {temp:name}", "Ann Shop Draft"),
        ("{{team}} {{absent}} {{absent?}} {{user:name}}", "{team} {absent} {absent?} {user:name}"),
        ("{sly}", STATE["sly"]),
        ('{"limit":{zero}}', '{"limit":0}'),
    ],
)
async def test_placeholders_are_filled_from_state(written, filled):
    assert await sent(written) == filled


@pytest.mark.parametrize(
    "text",
    [
        'Answer as {"risk": {"level": "high"}}.',
        "Look in ${HOME} and ${{ secrets.KEY }}.",
        "{} {0} { team } {a-b} {team:>5} {other:name} {{ team }} } {",
        r"\d{3} \d{1,3}",
    ],
)
async def test_other_braces_stay_as_they_are(text):
    assert await sent(text) == text


async def test_an_optional_user_key_is_empty_in_a_run_without_a_user():
    assert await sent("Hello{user:name?}.", state={}, user_id=None) == "Hello."


async def test_a_missing_key_is_named_before_the_model_is_asked_and_a_corrected_agent_resumes(store):
    agent = scripted(instruction="For {teem}.")
    with pytest.raises(MissingStateKey, match="'teem'"):
        await Runner(agent, store=store).run("Go", run_id="r", state={"team": "ops"})
    assert requests_of(agent) == []
    corrected = scripted("Done.", instruction="For {team}.")
    await Runner(corrected, store=store).resume("r")
    assert requests_of(corrected)[0].instruction == "For ops."


@pytest.mark.parametrize("instruction", ["Spent {spent}.", lambda ctx: f"Spent {ctx.state['spent']}."])
async def test_the_instruction_is_made_anew_for_each_model_call_and_after_a_pause(instruction, store):
    @tool(confirm=lambda args: args["amount"] > 5)
    def spend(amount: int, ctx: Context) -> None:
        ctx.state["spent"] += amount

    calls = [ToolCall("spend", {"amount": amount}) for amount in (5, 10)]
    agent = scripted(*calls, "Done.", instruction=instruction, tools=[spend])
    runner = Runner(agent, store=store)
    await answer(runner, await runner.run("Go", state={"spent": 0}), True)
    assert [request.instruction for request in requests_of(agent)] == ["Spent 0.", "Spent 5.", "Spent 15."]


async def test_a_function_reads_the_context_and_its_text_is_no_template():
    async def instruction(ctx: Context[str]) -> str:
        return f"{ctx.agent.name} {ctx.user_id} {ctx.deps} {ctx.state['team']} " + "{team} {{team}}"

    assert await sent(instruction, deps="db") == "agent ann db ops {team} {{team}}"


@pytest.mark.parametrize(
    "misdeed",
    [
        lambda ctx: ctx.state.update(team="other") or "",
        lambda ctx: ctx.state["limits"]["day"].append(2) or "",
        lambda ctx: ctx.interrupt("Who?"),
        lambda ctx: None,
    ],
    ids=["writes", "changes in place", "asks", "returns no text"],
)
async def test_a_function_may_only_read_and_must_return_text(misdeed):
    with pytest.raises(UsageError):
        await sent(misdeed)


@pytest.mark.parametrize("instruction", ["", "{absent?}", lambda ctx: ""])
async def test_with_nothing_to_say_there_is_no_system_message(instruction):
    agent = scripted("Done.", instruction=instruction)
    await Runner(agent, store="memory").run("Go")
    assert [message.role for message in requests_of(agent)[0].messages] == ["user"]


@pytest.mark.parametrize("rule", ["Serve {team}.", lambda ctx: f"Serve {ctx.state['team']}."])
async def test_the_roots_global_instruction_comes_first_then_the_agents_own_then_the_transfer_targets(rule):
    child = scripted("Done.", name="child", instruction="Refund.", global_instruction="Ignored.")
    transfer = ToolCall("transfer_to_agent", {"agent_name": "child"})
    root = scripted(transfer, name="root", instruction="Route.", global_instruction=rule, sub_agents=[child])
    await Runner(root, store="memory").run("Go", state={"team": "ops"})
    for agent, own in (root, "Route."), (child, "Refund."):
        first, second, targets = requests_of(agent)[0].instruction.split("\n\n")
        assert (first, second) == ("Serve ops.", own) and "transfer_to_agent" in targets


async def test_an_instruction_reads_what_an_earlier_agent_left_in_state():
    assessor = scripted("high", name="assessor", output_key="risk")
    approver = scripted("Done.", name="approver", instruction="The risk is {risk}.")
    await Runner(SequentialAgent("both", [assessor, approver]), store="memory").run("Go")
    assert requests_of(approver)[0].instruction == "The risk is high."


async def test_in_chinese_the_model_hears_of_errors_and_rejections_in_chinese(store):
    @tool(confirm=lambda args: args["divisor"] == 1)
    def divide(divisor: int) -> float:
        return 1 / divisor

    calls = [ToolCall("divide", arguments) for arguments in ({}, "{", {"divisor": 0}, {"divisor": 1})]
    agent = scripted([ToolCall("absent"), *calls], "好。", tools=[divide])
    runner = Runner(agent, store=store, language="zh")
    [question] = (await runner.run("开始", run_id="r")).interrupts
    await runner.resume("r", {question.id: False})
    for seen, part in zip(results_seen(agent), ["没有名为", "参数无效", "JSON 对象", "执行失败", "拒绝"], strict=True):
        assert part in seen
