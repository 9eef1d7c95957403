"""What hooks can see and change."""

import asyncio

import pytest
from msgspec.structs import replace
from pydantic import BaseModel

from bide import (
    Agent,
    Approve,
    Context,
    Image,
    LoopAgent,
    Message,
    Middleware,
    ModelError,
    Reject,
    Rejected,
    Runner,
    SequentialAgent,
    Settings,
    ToolCall,
    ToolError,
    Toolset,
    UsageError,
    tool,
)
from bide.events import MessageEvent, ModelEnd, Retry, TextDelta, ToolCallDelta, ToolDelta, ToolEnd
from bide.testing import ScriptedModel
from bide.tools import exit, exit_loop
from tests.agents.hooks import PAY, assert_paired, caller, passing, paying, shown
from tests.support import answer, custom, events_of, requests_of, results_seen, scripted


class Verdict(BaseModel):
    text: str


def run(agent, input="Go.", *plugins, **options):
    return Runner(agent, store="memory", middleware=plugins).run(input, **options)


async def test_the_first_middleware_is_outermost_around_the_agent_the_model_and_tools():
    log = []

    def layer(name):
        def around(subject):
            async def wrap(ctx, value, call_next):
                log.append((subject, f"{name}("))
                result = await call_next(value)
                log.append((subject, f"){name}"))
                return result

            return wrap

        return Middleware(**{f"wrap_{subject}": around(subject) for subject in ("agent", "model", "tool")})

    await run(caller(PAY, tools=[paying([])], middleware=[layer("B"), layer("C")]), "Go.", layer("A"))
    for subject, times in ("agent", 1), ("model", 2), ("tool", 1):
        assert "".join(text for each, text in log if each == subject) == "A(B(C()C)B)A" * times


async def test_a_before_hook_that_returns_a_value_skips_the_call():
    paid = []
    skips_tool = caller(PAY, tools=[paying(paid)], middleware=[Middleware(before_tool=lambda ctx, call: {"ok": False})])
    assert ((await run(skips_tool)).output, paid) == ('{"ok":false}', [])
    for hook in "before_model", "before_agent":
        running = run(scripted(middleware=[Middleware(**{hook: lambda ctx, value: "Closed."})]))
        result = await running
        assert [message.text for message in result.messages] == ["Go.", result.output] == ["Go.", "Closed."]
        assert result.usage.input_tokens == 0
        assert_paired(await events_of(running))


async def test_after_hooks_replace_results_and_their_state_changes_are_recorded():
    async def after_tool(ctx, call, result):
        ctx.state["calls"] = ctx.state.get("calls", 0) + 1
        return result.upper()

    hooks = Middleware(
        after_tool=after_tool,
        after_model=lambda ctx, request, reply: f"{reply.text}!" if reply.text else None,
        after_agent=lambda ctx, input, output: f"{input} {output}",
    )
    running = run(caller(PAY, tools=[paying([])], middleware=[hooks]))
    events, result = await events_of(running), await running
    assert (result.output, result.state, result.messages[-1].text) == ("Go. PAID 5.!", {"calls": 1}, "Go. PAID 5.!")
    assert [event.result.text for event in events if isinstance(event, ToolEnd)] == ["PAID 5."]
    assert [event.message.text for event in events if isinstance(event, MessageEvent)] == ["", "PAID 5.!"]
    assert sum(event.usage.input_tokens for event in events if isinstance(event, ModelEnd)) == 4
    assert result.usage.input_tokens == 4
    assert_paired(events)


async def test_instruction_tools_and_direct_return_can_depend_on_the_run():
    def after_tool(ctx, call, result):
        if ctx.state["temp:quick"]:
            ctx.return_directly()

    hooks = Middleware(
        before_agent=lambda ctx, input: ctx.state.update({"temp:quick": input == "Quick."}),
        instruction=lambda ctx: "Hurry." if ctx.state["temp:quick"] else "",
        tools=[Toolset(lambda ctx: [paying([])] if ctx.state["temp:quick"] else [])],
        after_tool=after_tool,
    )
    agent = scripted(PAY, "No.", instruction="Buy.", middleware=[hooks])
    assert [(await run(agent, text)).output for text in ("Quick.", "Slow.")] == ["Paid 5.", "No."]
    assert [(each.instruction, len(each.tools)) for each in requests_of(agent)] == [("Buy.\n\nHurry.", 1), ("Buy.", 0)]


@pytest.mark.parametrize(
    "cut", [lambda m: m[-1:], lambda m: m[:-1], lambda m: m[1:], lambda m: [], lambda m: [*m, *m[1:]], reversed]
)
async def test_a_rewritten_history_is_made_valid_and_applies_to_that_request_only(cut):
    hooks = Middleware(before_model=lambda ctx, request: request.replace(messages=list(cut(request.messages))))
    agent = scripted(PAY, "Done.", tools=[paying([])], middleware=[hooks])
    assert len((await run(agent)).messages) == 4
    for request in requests_of(agent):
        ids = [call.id for message in request.messages for call in message.tool_calls]
        assert request.messages[0].role == "user" and len(set(ids)) == len(ids)


async def test_a_given_call_with_no_result_gets_a_stand_in_and_a_complete_history_is_unchanged():
    call, seen = replace(PAY, id="1"), []
    history = [Message.user("Pay."), Message.assistant(call), Message.tool(call, "Paid."), Message.user("And?")]
    agent = scripted("A", "B", middleware=[Middleware(before_model=lambda ctx, request: seen.append(request.messages))])
    await run(agent, history)
    await run(agent, [*history[:2], history[3]])
    assert seen == [request.messages for request in requests_of(agent)]
    assert seen[0] == history and "cancelled" in seen[1][2].text


async def test_a_hidden_tool_can_be_neither_called_nor_forced_and_none_can_be_added():
    paid, settings = [], Settings(tool_choice="pay")
    hide = Middleware(before_model=lambda ctx, request: request.replace(tools=[]))
    agent = caller(PAY, tools=[paying(paid)], middleware=[hide], settings=settings)
    await run(agent)
    assert paid == [] and requests_of(agent)[0].settings.tool_choice is None
    add = Middleware(before_model=lambda ctx, request: request.replace(tools=[paying(paid)]))
    with pytest.raises(UsageError, match="added the tool 'pay'"):
        await run(scripted(middleware=[add]))


async def test_a_person_approves_the_edited_arguments_and_no_hook_can_change_them_afterwards(store):
    paid, amounts = [], iter([7, 1000])
    edit = Middleware(before_tool=lambda ctx, call: replace(call, arguments={"amount": next(amounts)}))
    runner = Runner(caller(PAY, tools=[paying(paid, confirm=True)], middleware=[edit]), store=store)
    paused = await runner.run("Go.")
    assert [(each.tool, each.args) for each in paused.interrupts] == [("pay", {"amount": 7})]
    assert ((await answer(runner, paused, True)).output, paid) == ("Paid 7.", [7])


@pytest.mark.parametrize("decision", [Approve({"amount": 2}), Reject("Too much."), Approve({"amount": 5})])
async def test_the_model_is_told_of_an_edit_or_a_rejection_as_without_middleware(decision):
    outputs = []
    for middleware in [], [passing()]:
        runner = Runner(caller(PAY, tools=[paying([], confirm=True)], middleware=middleware), store="memory")
        outputs.append((await answer(runner, await runner.run("Go."), decision)).output)
    assert outputs[0] == outputs[1]


async def test_each_call_of_a_retrying_hook_needs_its_own_approval():
    async def insist(ctx, call, call_next):
        try:
            return await call_next(call)
        except Rejected:
            return await call_next(call)

    paid = []
    agent = caller(PAY, tools=[paying(paid, confirm=True)], middleware=[Middleware(wrap_tool=insist)])
    runner = Runner(agent, store="memory")
    again = await answer(runner, await runner.run("Go."), False)
    assert (again.status, paid) == ("paused", [])
    assert ((await answer(runner, again, True)).output, paid) == ("Paid 5.", [5])


async def test_a_hook_can_turn_an_error_into_a_reply_and_explain_leaks_no_message():
    async def pay(amount: int):
        raise OSError("password=1")

    async def wrap_tool(ctx, call, call_next):
        try:
            return await call_next(call)
        except (OSError, ToolError) as error:
            return f"<{ctx.explain(error)}>"

    async def wrap_model(ctx, request, call_next):
        try:
            return await call_next(request)
        except ModelError:
            return "Try later."

    hooks = Middleware(wrap_tool=wrap_tool, wrap_model=wrap_model)
    agent = scripted([PAY, ToolCall("nope"), ToolCall("pay")], ModelError("Down"), tools=[pay], middleware=[hooks])
    assert (await run(agent)).output == "Try later."
    failed, unknown, bad = results_seen(agent)
    assert "OSError" in failed and "password" not in failed and "nope" in unknown and "amount" in bad
    assert {text[0] for text in (failed, unknown, bad)} == {"<"}


async def test_transfer_exit_loop_exit_and_direct_returns_pass_through_hooks():
    names = []
    plugin = passing(after_tool=lambda ctx, call, result: names.append(call.name))
    transfer = ToolCall("transfer_to_agent", {"agent_name": "expert"})
    steps = [
        LoopAgent("loop", [scripted(ToolCall("exit_loop"), name="critic", tools=[exit_loop])]),
        scripted(PAY, name="payer", tools=[paying([], return_directly=True)]),
        scripted(
            transfer, sub_agents=[scripted(ToolCall("exit", {"final_result": "Bye."}), name="expert", tools=[exit])]
        ),
        scripted(name="never"),
    ]
    assert (await run(SequentialAgent("all", steps), "Go.", plugin)).output == "Bye."
    assert names == ["exit_loop", "pay", "transfer_to_agent", "exit"]


@pytest.mark.parametrize("kind", ["sequence", "custom"])
async def test_a_hook_can_take_steps_and_replace_the_output_after_a_child_has_exited(kind):
    async def after_agent(ctx, input, output):
        return await ctx.step("shout", output.upper)

    async def both(ctx, input):
        await ctx.run(leaver)
        raise AssertionError("it went on")

    leaver = scripted(ToolCall("exit", {"final_result": "Bye."}), tools=[exit])
    inner = SequentialAgent("inner", [leaver]) if kind == "sequence" else custom(both, sub_agents=[leaver])
    inner = inner.copy(middleware=[Middleware(after_agent=after_agent)])
    assert (await run(SequentialAgent("outer", [inner, scripted(name="never")]))).output == "BYE."


@pytest.mark.parametrize("reply", ['{"text": "bad"}', ToolCall("set_model_response", {"text": "bad"})])
async def test_a_typed_answer_passes_no_tool_hook_and_keeps_its_type_when_a_plugin_changes_it(reply):
    async def after_agent(ctx, input, output):
        await ctx.run(custom(nothing, "audit"))
        return Verdict(text=f"{output.text}!")

    async def nothing(ctx, input):
        return None

    hooks = Middleware(before_tool=lambda ctx, call: "Denied.", after_agent=after_agent)
    judge = scripted(reply, output_type=Verdict, middleware=[hooks])
    assert (await run(SequentialAgent("all", [judge], middleware=[hooks]))).output == Verdict(text="bad!!")


async def test_media_reach_the_hook_and_the_model():
    image, seen = Image.from_bytes(b"\x89PNG\r\n\x1a\n"), []

    def after_tool(ctx, call, result):
        seen.append(result[1:])
        return "No picture." if len(seen) == 2 else None

    look = tool(lambda: ["Here.", image], name="look")
    agent = caller(ToolCall("look"), ToolCall("look"), tools=[look], middleware=[Middleware(after_tool=after_tool)])
    result = await run(agent)
    assert seen == [[image], [image]]
    assert [message.media for message in result.messages if message.role == "tool"] == [[image], []]


async def test_no_delta_has_text_that_a_hook_took_out():
    async def read(name: str):
        yield f"{name} "
        yield "text"

    def after_model(ctx, request, reply):
        for call in reply.tool_calls:
            call.arguments.pop("secret", None)
        return reply.text.replace("secret", "***") or None

    hooks = Middleware(after_model=after_model, after_tool=lambda ctx, call, text: "***" if "TOP" in text else None)
    calls = [ToolCall("read", {"name": "TOP", "secret": 1}), ToolCall("read", {"name": "plain"})]
    events = await events_of(run(scripted(calls, "A secret word.", tools=[read], middleware=[hooks])))
    assert not [event for event in events if "secret" in event.to_json() or isinstance(event, Retry | ToolCallDelta)]
    assert [event.text for event in events if isinstance(event, ToolDelta)] == ["plain ", "text"]
    assert shown(events) == "A *** word."


@pytest.mark.parametrize("changes_output", [True, False])
@pytest.mark.parametrize("at_once", [True, False])
@pytest.mark.parametrize("pick", [0, 1])
async def test_of_several_requests_readers_are_left_with_the_chosen_reply_and_all_are_billed(
    pick, at_once, changes_output
):
    async def best(ctx, request, call_next):
        if at_once:
            return (await asyncio.gather(call_next(request), call_next(request)))[pick]
        return [await call_next(request), await call_next(request)][pick]

    class Slow(ScriptedModel):
        def stream(self, *args, **options):
            return Interleaved(super().stream(*args, **options))

    class Interleaved:
        def __init__(self, inner):
            self.inner = inner

        async def __aenter__(self):
            self.stream = await self.inner.__aenter__()
            self.reply = self.stream.reply
            return self

        async def __aexit__(self, *error):
            await self.inner.__aexit__(*error)

        async def __aiter__(self):
            async for delta in self.stream:
                await asyncio.sleep(0)
                yield delta

    texts = "One two three.", "Four five six."
    hooks = Middleware(wrap_model=best, changes_output=changes_output)
    running = run(Agent("agent", model=Slow(*texts), middleware=[hooks]))
    events, result = await events_of(running), await running
    assert shown(events) == result.output == texts[pick] and result.usage.input_tokens == 2
    assert not changes_output or "".join(e.text for e in events if isinstance(e, TextDelta)) == texts[pick]
    assert_paired(events)


async def test_deltas_stream_live_if_no_middleware_changes_the_output():
    kinds = {}
    for flag in True, False:
        events = await events_of(run(scripted("Hi.", middleware=[passing(changes_output=flag)])))
        kinds[flag] = [event.type for event in events if isinstance(event, TextDelta | ModelEnd)]
    assert kinds == {True: ["model_end", "text_delta"], False: ["text_delta", "model_end"]}


async def test_a_hook_can_give_an_agent_and_its_children_another_input():
    async def translate(ctx, input, call_next):
        return await call_next("Hello.")

    child = scripted("Hi.")
    result = await run(SequentialAgent("all", [child], middleware=[Middleware(wrap_agent=translate)]), "Hallo.")
    assert [message.text for message in requests_of(child)[0].messages] == ["Hello."]
    assert result.messages[0].text == "Hallo."


async def test_an_agent_that_a_hook_runs_again_knows_what_it_has_done():
    async def retry(ctx, input, call_next):
        try:
            await call_next(input)
        except ModelError:
            await call_next(input)
        return await call_next("Shorter.")

    replies = PAY, ModelError("Down"), "It is paid.", "Paid."
    agent = scripted(*replies, tools=[paying([])], middleware=[Middleware(wrap_agent=retry)])
    assert (await run(agent)).output == "Paid."
    assert [each.text for each in requests_of(agent)[-1].messages] == ["Go.", "", "Paid 5.", "It is paid.", "Shorter."]


async def test_hooks_around_an_agent_as_a_tool_see_its_answer_but_not_its_calls():
    seen = []
    inner = caller(PAY, name="inner", tools=[paying([])])
    hooks = Middleware(after_tool=lambda ctx, call, result: seen.append((call.name, result)))
    await run(caller(ToolCall("inner", {"request": "Pay."}), tools=[inner.as_tool()], middleware=[hooks]))
    assert seen == [("inner", "Paid 5.")]


async def test_middleware_stores_replies_arguments_and_results_no_second_time(store):
    async def echo(text: str, ctx: Context) -> str:
        return text.upper()

    async def audit(ctx, value, result):
        await ctx.step("audit", int)

    sizes = []
    for name, middleware in ("plain", []), ("wrapped", [passing(after_model=audit, after_tool=audit)]):
        agent = scripted(["r" * 10_000, ToolCall("echo", {"text": "a" * 10_000})], "Done.", tools=[echo])
        await Runner(agent, store=store, middleware=middleware).run("Go.", run_id=name)
        sizes.append(sum(map(len, (await store.load(name)).batches)))
    assert sizes[1] - sizes[0] < 2000


async def test_mistakes_are_named():
    async def forgets_to_return(ctx, request, call_next):
        await call_next(request)

    async def passes_text(ctx, request, call_next):
        return await call_next("Hi")

    async def twice(ctx, input, call_next):
        return [await call_next(input), await call_next(input)]

    with pytest.raises(UsageError, match="no hook named 'befor_tool'"):
        Middleware(befor_tool=print)
    with pytest.raises(UsageError, match="list of Middleware instances"):
        scripted(middleware=[Middleware])
    for hook, problem in (forgets_to_return, "assistant Message or text"), (passes_text, "takes a ModelRequest"):
        with pytest.raises(UsageError, match=problem):
            await run(scripted("Hi.", middleware=[Middleware(wrap_model=hook)]))
    with pytest.raises(UsageError, match="only once"):
        await run(SequentialAgent("all", [scripted("Hi.")], middleware=[Middleware(wrap_agent=twice)]))
