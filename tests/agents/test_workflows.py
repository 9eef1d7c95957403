import asyncio

import pytest

from bide import Context, LoopAgent, ModelError, ParallelAgent, Reject, Runner, SequentialAgent, ToolCall, UsageError
from bide.tools import ask_user, exit, exit_loop
from tests.support import custom, events_of, requests_of, results_seen, scripted
from tests.teams import EXIT_LOOP, Bank, Gate, asked, exit_with, pay, resume, run, said, seen, soon, transfer


def leaver(*replies, name="leaver", **options):
    return scripted(*replies, name=name, tools=[exit_loop, exit], **options)


def authors(result):
    return [message.author for message in result.messages if message.role == "assistant"]


@pytest.mark.parametrize("name", ["", " ", "user", None])
def test_an_agent_needs_a_name_other_than_user(name):
    with pytest.raises(UsageError, match="name"):
        scripted(name=name)


@pytest.mark.parametrize("name", ["root", "twin"])
def test_a_name_that_is_used_twice_anywhere_in_the_tree_is_refused(name):
    with pytest.raises(UsageError, match=f"'{name}'"):
        SequentialAgent("root", [scripted(name="twin"), LoopAgent("loop", [scripted(name=name)])])


@pytest.mark.parametrize(("kind", "output"), [(SequentialAgent, None), (LoopAgent, None), (ParallelAgent, {})])
async def test_a_workflow_without_children_ends_at_once(kind, output):
    result = await run(kind("empty", []))
    assert (result.status, result.output) == ("completed", output)


async def test_each_child_of_a_sequence_sees_the_input_and_the_earlier_messages_and_state():
    a = scripted("one", name="a", output_key="first")
    b = scripted("two", name="b", instruction="After {first}.")
    result = await run(SequentialAgent("both", [a, b]))

    assert (seen(a), seen(b)) == (["go"], ["go", said("a", "one")])
    assert requests_of(b)[0].instruction == "After one."
    assert (result.output, result.usage.output_tokens) == ("two", 2)


@pytest.mark.parametrize("kind", [SequentialAgent, LoopAgent])
async def test_an_error_stops_the_rest_and_a_resume_goes_on_from_it(kind, store):
    a, b = scripted("a", name="a"), scripted(ModelError("down"), "b", name="b")
    c = leaver(exit_with("c"), name="c")
    async with Runner(kind("all", [a, b, c]), store=store) as runner:
        with pytest.raises(ModelError, match="down"):
            await runner.run("go", run_id="r")
        assert asked(a, b, c) == [1, 1, 0]
        assert (await runner.resume("r")).output == "c"
    assert asked(a, b, c) == [1, 2, 1]


async def test_exit_ends_the_run_from_any_depth_with_its_text():
    quitter, peer, after = leaver(exit_with("Enough.")), scripted(name="peer"), scripted(name="after")
    root = SequentialAgent("root", [LoopAgent("loop", [SequentialAgent("inner", [quitter, peer])]), after])
    result = await run(root)
    assert (result.status, result.output, asked(quitter, peer, after)) == ("completed", "Enough.", [1, 0, 0])


async def test_an_exit_waits_for_the_approval_in_its_own_turn(store):
    bank, after = Bank(), scripted(name="after")
    root = SequentialAgent("root", [scripted([exit_with("Bye."), pay()], tools=[exit, bank.pay]), after])
    paused = await run(root, store)
    assert paused.status == "paused"
    assert (await resume(root, store, paused, True)).output == "Bye."
    assert (bank.paid, asked(after)) == ([5], [0])


async def test_a_pause_holds_back_later_children_and_repeats_no_earlier_request(store):
    bank = Bank()
    a, b, c = scripted("a", name="a"), bank.payer("b"), scripted("c", name="c")
    root = SequentialAgent("root", [a, b, c])
    paused = await run(root, store)
    assert (paused.interrupts[0].path, asked(a, b, c), bank.paid) == (("root", "b"), [1, 1, 0], [])

    result = await resume(root, store, paused, True)
    assert (result.output, asked(a, b, c), bank.paid) == ("c", [1, 2, 1], [5])


async def test_a_loop_ends_normally_at_its_maximum_and_each_round_sees_the_earlier_ones():
    a, b = scripted("a1", "a2", name="a"), scripted("b1", "b2", name="b")
    result = await run(LoopAgent("loop", [a, b], max_iterations=2))
    assert (result.status, result.output) == ("completed", "b2")
    assert seen(b) == ["go", said("a", "a1"), "b1", said("a", "a2")]


async def test_a_loop_is_unbounded_only_when_asked():
    async def count(ctx: Context, input):
        ctx.state["rounds"] = ctx.state.get("rounds", 0) + 1
        if ctx.state["rounds"] == 150:
            ctx.break_loop()

    assert (await run(LoopAgent("loop", [custom(count)]))).state == {"rounds": 10}
    assert (await run(LoopAgent("loop", [custom(count)], max_iterations=None))).state == {"rounds": 150}
    with pytest.raises(UsageError, match="max_iterations"):
        LoopAgent("loop", [custom(count)], max_iterations=0)


async def test_each_round_of_a_loop_asks_anew(store):
    question = ToolCall("ask_user", {"question": "More?"}, id="same")
    asker = scripted(question, "1", question, "2", question, "3", tools=[ask_user])
    root = LoopAgent("loop", [asker], max_iterations=3)
    result, ids = await run(root, store), set()
    for answer in "first", "second", "third":
        ids |= {interrupt.id for interrupt in result.interrupts}
        result = await resume(root, store, result, answer)

    assert (result.status, result.output, len(ids)) == ("completed", "3", 3)
    assert results_seen(asker) == ["first", "second", "third"]


async def test_an_approval_in_one_round_does_not_cover_the_same_call_in_the_next(store):
    bank = Bank()
    root = LoopAgent("loop", [scripted(pay(), "1", pay(), "2", tools=[bank.pay])], max_iterations=2)
    second = await resume(root, store, await run(root, store), True)
    result = await resume(root, store, second, Reject("once is enough"))
    assert (result.output, bank.paid) == ("2", [5])


async def test_exit_loop_skips_the_rest_of_the_round_and_what_follows_the_loop_runs_once():
    first, last = leaver("again", EXIT_LOOP), scripted("last", name="last")
    summary = scripted("summary", name="summary")
    result = await run(SequentialAgent("root", [LoopAgent("loop", [first, last]), summary]))
    assert (result.output, asked(first, last, summary)) == ("summary", [2, 1, 1])


async def test_exit_loop_ends_only_the_innermost_loop():
    inner = LoopAgent("inner", [leaver(EXIT_LOOP, EXIT_LOOP)])
    result = await run(LoopAgent("outer", [inner, scripted("1", "2", name="after")], max_iterations=2))
    assert authors(result) == ["leaver", "after", "leaver", "after"]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda agent: SequentialAgent("wrapper", [agent, scripted(name="skipped")]),
        lambda agent: ParallelAgent("wrapper", [scripted("beside"), agent]),
        lambda agent: scripted(transfer("leaver"), sub_agents=[agent]),
    ],
    ids=["sequence", "parallel", "transfer"],
)
async def test_exit_loop_reaches_its_loop_through_other_agents(wrap):
    agent = leaver(EXIT_LOOP)
    result = await run(SequentialAgent("root", [LoopAgent("loop", [wrap(agent)]), scripted("end", name="end")]))
    assert (result.output, asked(agent)) == ("end", [1])


async def test_exit_loop_outside_a_loop_does_not_stop_a_sequence():
    result = await run(SequentialAgent("root", [leaver(EXIT_LOOP, "stays"), scripted("next")]))
    assert result.output == "next"


async def test_a_loop_that_was_left_stays_left_after_a_pause(store):
    bank = Bank()
    checker = scripted([EXIT_LOOP, pay(1)], name="checker", tools=[exit_loop, bank.pay])
    root = SequentialAgent("root", [LoopAgent("loop", [checker]), bank.payer(amount=2)])
    second = await resume(root, store, await run(root, store), True)
    assert (await resume(root, store, second, True)).output == "payer done"
    assert (bank.paid, asked(checker)) == ([1, 2], [1])


async def test_parallel_branches_start_together_and_output_a_dict_by_name():
    together = asyncio.Barrier(3)

    async def meet(request):
        await soon(together.wait())
        return request.instruction

    result = await run(ParallelAgent("all", [scripted(meet, name=name, instruction=name * 2) for name in "cab"]))
    assert list(result.output.items()) == [("c", "cc"), ("a", "aa"), ("b", "bb")]


async def test_a_branch_shares_its_siblings_state_but_never_sees_its_messages():
    gate = Gate()
    fast = scripted("fast", name="fast", output_key="news")
    late = scripted("late", name="late", instruction="{news}")
    slow = SequentialAgent("slow", [scripted(gate.then("early"), name="early"), late])
    after = scripted("after", name="after")
    fork = ParallelAgent("fork", [ParallelAgent("nested", [slow]), fast])

    def open_after_fast(event):
        if (event.type, event.agent) == ("agent_end", "fast"):
            gate.open()

    await run(SequentialAgent("root", [scripted("intro", name="intro"), fork, after]), listeners=[open_after_fast])
    assert requests_of(late)[0].instruction == "fast"
    assert seen(late) == ["go", said("intro", "intro"), said("early", "early")]
    assert seen(after) == ["go", *(said(name, name) for name in ("intro", "early", "late", "fast"))]


async def test_all_paused_branches_are_reported_together_and_resume_alone(store):
    bank = Bank()
    a, b, free = bank.payer("a", 1), bank.payer("b", 2), scripted("free", name="free")
    root = ParallelAgent("root", [free, a, b])
    paused = await run(root, store)
    first, second = paused.interrupts
    assert [(first.path, first.args), (second.path, second.args)] == [
        (("root", "a"), {"amount": 1}),
        (("root", "b"), {"amount": 2}),
    ]

    async with Runner(root, store=store) as runner:
        half = await runner.resume(paused.run_id, {second.id: True})
    assert (half.interrupts, bank.paid, asked(free, a, b)) == ([first], [2], [1, 1, 2])

    result = await resume(root, store, half, True)
    assert (result.output, bank.paid) == ({"free": "free", "a": "a done", "b": "b done"}, [2, 1])
    assert seen(a) == ["go", "", "paid 1"]


async def test_a_failed_branch_is_named_and_its_sibling_finishes_its_effect_and_stops(store):
    gate = Gate()

    async def fail(request):
        await gate.reached()
        return ModelError("down")

    def open_after_failure(event):
        if event.type == "agent_end" and event.error:
            gate.open()

    broken, worker = scripted(fail, "mended", name="broken"), scripted(ToolCall("hold"), "done", tools=[gate.hold])
    async with Runner(ParallelAgent("root", [worker, broken]), store=store) as runner:
        with pytest.raises(ModelError, match="broken"):
            await runner.run("go", run_id="r", listeners=[open_after_failure])
        assert (gate.passed, asked(worker)) == (1, [1])
        assert (await runner.resume("r")).output == {"agent": "done", "broken": "mended"}
    assert gate.entered == 1


async def test_the_stored_error_of_a_failed_run_names_the_branch():
    root = ParallelAgent("root", [scripted("fine"), scripted(ModelError("down"), name="broken")])
    async with Runner(root, store="memory") as runner:
        with pytest.raises(ModelError):
            await runner.run("go", run_id="r")
        assert "broken" in (await runner.get("r")).error


async def test_an_exit_in_one_branch_drops_no_approval_of_another(store):
    bank, after = Bank(), scripted(name="after")
    root = SequentialAgent("root", [ParallelAgent("fork", [leaver(exit_with("Bye.")), bank.payer()]), after])
    result = await resume(root, store, await run(root, store), True)
    assert (result.output, bank.paid, asked(after)) == ("Bye.", [5], [0])


async def test_a_deep_pause_resumes_in_its_own_round_and_branch(store):
    bank = Bank()
    payer = scripted("nothing due", pay(), "paid", "nothing due", name="payer", tools=[bank.pay])
    clerk, auditor = scripted("1", "2", "3", name="clerk"), scripted("1", "2", "3", name="auditor")
    root = LoopAgent("loop", [ParallelAgent("fork", [SequentialAgent("line", [clerk, payer]), auditor])], 3)
    paused = await run(root, store)
    assert (paused.interrupts[0].path, asked(clerk, auditor)) == (("loop", "fork", "line", "payer"), [2, 2])

    result = await resume(root, store, paused, True)
    assert (result.output, bank.paid) == ({"line": "nothing due", "auditor": "3"}, [5])
    assert asked(clerk, auditor, payer) == [3, 3, 4]


async def test_events_of_branches_and_rounds_can_be_told_apart_and_keep_their_address_after_a_resume(store):
    bank = Bank()
    payer = scripted("1", pay(), "2", name="payer", tools=[bank.pay])
    root = LoopAgent("loop", [ParallelAgent("fork", [payer, scripted("1", "2", name="other")])], max_iterations=2)
    async with Runner(root, store=store) as runner:
        before = await events_of(runner.run("go", run_id="r"))
        [question] = (await runner.get("r")).interrupts
        after = await events_of(runner.resume("r", {question.id: True}))

    replies = [event for event in before + after if event.type == "message"]
    assert {event.path for event in replies} == {("loop", "fork", "payer"), ("loop", "fork", "other")}
    assert len({event.address for event in replies}) == len(replies) == 5
    [start], [end] = [e for e in before if e.type == "tool_start"], [e for e in after if e.type == "tool_end"]
    assert (start.path, start.address) == (end.path, end.address) == (question.path, question.address)
