"""Retries, timeouts and failures of nodes."""

import asyncio
import threading
from collections.abc import AsyncIterator
from contextlib import suppress
from functools import partial
from typing import Any

import pytest

from bide import Agent, Context, Outcome, OutcomeUnknown, Rerun, Store, ToolCall, tool
from bide.compose import Chain, InvalidInput, Map, NodeTimeout, RetryPolicy, RunTools
from bide.events import Retry
from bide.testing import ScriptedModel
from tests.compose.durable import LIMIT, RUN, Calls, Clock, Job, asked, attempts, beside, chain, forever, settle
from tests.support import Crash, custom, requests_of, scripted


async def test_the_default_policy_makes_five_attempts_with_waits_that_double(store: Store) -> None:
    calls, clock, retries = Calls(), Clock(), []

    def skip_the_wait(event: Any) -> None:
        if isinstance(event, Retry):
            retries.append(event)
            asyncio.get_running_loop().call_later(0.02, clock.expire)

    job = Job(chain("flow", calls.node("a", *map(OSError, range(9))), retries=True), store)
    with pytest.raises(OSError, match="4"):
        await job.run("in", listeners=[skip_the_wait])

    assert [(each.attempt, each.path) for each in retries] == [(number, ("flow", "a")) for number in (1, 2, 3, 4)]
    assert all(0.75 * most <= each.delay <= most for each, most in zip(retries, (1, 2, 4, 8), strict=True))
    assert 45 <= RetryPolicy().delay(5000) <= 60
    assert [event.error for event in await job.events("node_end")] == ["OSError: 4"]


async def test_invalid_input_and_errors_that_the_policy_refuses_are_not_retried(store: Store) -> None:
    calls, merged = Calls(), []
    with pytest.raises(InvalidInput):
        flow = Chain("flow").append(int, input_type=int, merge=merged.append, retries=attempts(3))
        await flow.compile().invoke("in")
    policy = attempts(5, retry_if=lambda error: isinstance(error, OSError))
    with pytest.raises(KeyError):
        await Job(chain("flow", calls.node("a", OSError(), KeyError()), retries=policy), store).run("in")

    assert (merged, calls) == ([["in"]], ["a", "a"])


async def test_a_crash_does_not_reset_the_count_but_resuming_a_failed_run_does(store: Store) -> None:
    calls = Calls()
    node = calls.node("a", OSError(), OSError(), Crash(), OSError("last"), OSError(), OSError())
    job = Job(chain("flow", node, retries=attempts(3), idempotent=True), store)
    with pytest.raises(Crash):
        await job.run("in")

    with pytest.raises(OSError, match="last"):
        await job.resume()
    assert (await job.resume()).output == "in a"


async def test_a_retry_keeps_the_key_and_repeats_no_step_or_state_write(store: Store) -> None:
    calls, keys = Calls(), set()
    step, stumble = calls.node("step"), calls.node("stumble", OSError(), Crash(), OSError())

    async def node(value: str, ctx: Context) -> str:
        keys.add(ctx.idempotency_key)
        ctx.state["count"] += 1
        value = await ctx.step("step", step, value)
        ctx.state["log"].append(value)
        await ctx.update("updated", lambda count: count + 1, 0)
        ctx.state["count"] += 1
        ctx.state["log"].append("again")
        return await stumble(value)

    job = Job(chain("flow", node, retries=attempts(3), idempotent=True), store)
    with pytest.raises(Crash):
        await job.run("in", state={"count": 0, "log": []})

    assert (await job.resume()).state == {"count": 2, "log": ["in step", "again"], "updated": 1}
    assert (calls.count("step"), calls.count("stumble"), len(keys)) == (1, 4, 1)


@pytest.mark.parametrize("rival_writes", ["during an attempt", "between attempts"])
@pytest.mark.parametrize("resumed", [False, True])
async def test_attempts_that_each_get_further_neither_double_their_appends_nor_lose_those_of_others(
    store: Store, rival_writes: str, resumed: bool
) -> None:
    tries, go, written = [], asyncio.Event(), asyncio.Event()

    async def node(value: str, ctx: Context) -> None:
        tries.append(log := ctx.state["log"])
        if rival_writes == "during an attempt" or len(tries) > 1:
            go.set()
            await written.wait()
        for count, letter in enumerate("abcd", 1):
            log.append(letter)
            if count == len(tries) < 4:
                raise OSError

    async def rival(value: str, ctx: Context) -> None:
        await go.wait()
        await ctx.update("log", lambda log: [*log, "rival"])
        written.set()

    job = Job(beside("flow", node=(node, {"retries": attempts(2 if resumed else 4)}), rival=rival), store)
    with suppress(OSError):
        await job.run("in", state={"log": []})
    result = await (job.resume() if resumed else job.get())

    assert sorted(result.state["log"]) == ["a", "b", "c", "d", "rival"]


async def test_a_retried_subgraph_or_agent_goes_on_where_it_failed(store: Store) -> None:
    calls = Calls()
    agent = scripted(ToolCall("pay", {"value": 1}), OSError(), "Done.", tools=[calls.node("pay")])
    sub = chain("sub", calls.node("a"), calls.node("b", OSError()))

    assert (await Job(chain("flow", sub, agent, retries=attempts(2)), store).run("in")).output == "Done."
    assert calls == ["a", "b", "b", "pay"]


async def test_a_cancel_ends_the_wait_for_a_retry(store: Store) -> None:
    calls = Calls()
    job = Job(chain("flow", calls.node("a", OSError()), retries=RetryPolicy(2, LIMIT, LIMIT)), store)
    async with job.runner() as runner:
        async for event in (run := runner.run("in", run_id=RUN)):
            if isinstance(event, Retry):
                assert await run.cancel() == "cancelled"

    assert (await job.resume()).output == "in a"


async def test_after_a_failure_running_nodes_finish_and_no_other_starts(store: Store) -> None:
    calls, started, failed = Calls(), asyncio.Event(), asyncio.Event()
    bad = calls.node("bad", OSError())

    async def fail(value: str) -> str:
        await started.wait()
        failed.set()
        return await bad(value)

    async def slow(value: str) -> str:
        started.set()
        await failed.wait()
        await settle()
        return await calls.node("slow")(value)

    job = Job(beside("flow", fail=fail, line=chain("line", slow, calls.node("next"))), store)
    with pytest.raises(OSError) as raised:
        await job.run("in")

    assert (calls, raised.value.__notes__[0].split(",")[0]) == (["bad", "slow"], "In node 'flow/fail'")
    assert (await job.resume()).output == ["in bad", "in slow next"]
    assert calls.count("slow") == 1


@pytest.mark.parametrize("retried", [False, True])
async def test_two_nodes_that_fail_at_once_both_run_again(store: Store, retried: bool) -> None:
    calls = Calls()
    node = partial(calls.node, meet=asyncio.Barrier(3))
    sub = beside("sub", a=node("a", OSError()), b=node("b", OSError()), c=node("c"))
    job = Job(chain("flow", sub, retries=attempts(1 + retried)), store)
    if not retried:
        with pytest.raises(OSError):
            await job.run("in")

    assert (await (job.run("in") if retried else job.resume())).output == ["in a", "in b", "in c"]
    assert sorted(calls) == ["a", "a", "b", "b", "c"]


async def test_a_failure_does_not_hide_an_unknown_outcome_beside_it(store: Store) -> None:
    node = partial(Calls().node, meet=asyncio.Barrier(2))
    job = Job(beside("flow", bad=node("bad", OSError()), pay=node("pay", OutcomeUnknown())), store)

    assert asked(await job.run("in")) == [("unknown_outcome", "flow/pay")]
    with pytest.raises(OSError):
        await job.answer(Outcome("paid"))
    assert (await job.resume()).output == ["in bad", "paid"]


async def test_no_more_nodes_run_at_once_than_the_cap_and_a_paused_one_holds_no_place(store: Store) -> None:
    running, counts, full = set(), [], asyncio.Barrier(2)

    async def work(value: str) -> None:
        running.add(token := object())
        await full.wait()
        await settle()
        counts.append(len(running))
        running.remove(token)

    nodes = {"held": (str, {"pause_before": True})} | {f"n{number}": work for number in range(6)}
    result = await Job(beside("flow", **nodes).compile(max_concurrency=2), store).run("in")

    assert (result.status, len(counts), max(counts)) == ("paused", 6, 2)


async def test_a_line_of_streams_runs_under_a_cap_of_one() -> None:
    async def speak(value: str) -> AsyncIterator[str]:
        for word in value:
            await settle()
            yield word

    async def upper(chunks: AsyncIterator[str]) -> AsyncIterator[str]:
        async for chunk in chunks:
            yield chunk.upper()

    assert await chain("flow", speak, upper, upper).compile(max_concurrency=1).invoke("abc") == "ABC"


def hanging(kind: str, clock: Clock, calls: Calls, idempotent: bool) -> tuple[Any, dict[str, Any]]:
    """A node of this kind, and its options. It calls `pay`, which outlasts the timeout the first time."""

    async def pay(value: Any) -> str:
        calls.append("pay")
        if len(calls) == 1:
            await clock.hang()
        return "paid"

    async def streaming(value: Any) -> AsyncIterator[str]:
        yield "pa"
        yield (await pay(value))[2:]

    async def stepping(ctx: Context, input: Any) -> str:
        return await ctx.step("pay", pay, input, idempotent=idempotent)

    paying, call = tool(pay, idempotent=idempotent), ToolCall("pay", {"value": 1})
    if own := {"function": pay, "stream": streaming, "tool": paying}.get(kind):
        return own, {"idempotent": idempotent}
    return {
        "subgraph": chain("sub", pay, idempotent=idempotent),
        "map": chain("sub", lambda value: [value]).append(Map(pay), idempotent=idempotent).append(lambda all: all[0]),
        "agent": scripted(call, "paid", tools=[paying]),
        "custom agent": custom(stepping),
        "tools": chain("sub", ScriptedModel(call), RunTools([paying]), lambda messages: messages[-1].text),
    }[kind], {}


KINDS = ["function", "stream", "tool", "subgraph", "map", "agent", "custom agent", "tools"]


@pytest.mark.parametrize("kind", KINDS)
async def test_a_node_that_times_out_is_retried_if_that_is_safe(store: Store, kind: str) -> None:
    node, options = hanging(kind, Clock(), calls := Calls(), idempotent=True)

    result = await Job(chain("flow", node, timeout=LIMIT, retries=attempts(2), **options), store).run("in")

    assert (result.output, calls) == ("paid", ["pay", "pay"])


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("collect", [False, True])
async def test_a_timeout_with_an_effect_under_way_is_neither_retried_nor_collected(
    store: Store, kind: str, collect: bool
) -> None:
    node, options = hanging(kind, Clock(), calls := Calls(), idempotent=False)
    node = Map(node, on_error="collect") if collect else node
    job = Job(chain("flow", node, timeout=LIMIT, retries=attempts(3), **options), store)

    result = await job.run(["in"] if collect else "in")
    assert result.status == "paused"
    while result.status == "paused":
        assert ([each.kind for each in result.interrupts], calls) == (["unknown_outcome"], ["pay"])
        result = await job.answer(Rerun())

    assert (result.output, calls) == (["paid"] if collect else "paid", ["pay", "pay"])


async def test_a_model_that_times_out_fails_the_run_resumably(store: Store) -> None:
    clock = Clock()
    job = Job(chain("flow", ScriptedModel(lambda request: clock.hang(), "Hello."), timeout=LIMIT), store)

    with pytest.raises(NodeTimeout, match="'model' timed out after 1000 s"):
        await job.run("in")
    assert (await job.resume()).output.text == "Hello."


@pytest.mark.parametrize("idempotent", [False, True])
async def test_a_sync_function_times_out_while_its_thread_runs(store: Store, idempotent: bool) -> None:
    clock, released, calls = Clock(), threading.Event(), Calls()

    def pay(value: str) -> str:
        calls.append("pay")
        if len(calls) > 1:
            return "second"
        clock.expire()
        released.wait()
        return "first"

    job = Job(chain("flow", pay, timeout=LIMIT, idempotent=idempotent, retries=attempts(2)), store)
    async with job.runner() as runner:
        result = await runner.run("in")
        released.set()

    assert (result.output, asked(result)) == (
        ("second", []) if idempotent else (None, [("unknown_outcome", "flow/pay")])
    )


@pytest.mark.parametrize("kind", ["subgraph", "agent", "custom agent"])
async def test_a_timeout_around_a_thread_keeps_its_result_and_starts_nothing_more(store: Store, kind: str) -> None:
    clock, calls = Clock(), Calls()
    after = calls.node("after")

    def pay(value: Any) -> str:
        calls.append("pay")
        clock.expire()
        return "paid"

    async def stepping(ctx: Context, input: str) -> str:
        return await ctx.step("after", after, await ctx.step("pay", pay, input))

    agent = scripted(ToolCall("pay", {"value": 1}), lambda request: after("paid"), tools=[pay])
    node = {"subgraph": chain("sub", pay, after), "agent": agent, "custom agent": custom(stepping)}[kind]
    job = Job(chain("flow", node, timeout=LIMIT), store)

    with pytest.raises(NodeTimeout):
        await job.run("in")
    assert calls == ["pay"]
    assert (await job.resume()).output == "paid after"
    assert calls == ["pay", "after"]


@pytest.mark.parametrize("kind", ["Map", "ctx.map"])
async def test_a_thread_that_fails_after_a_timeout_lets_no_item_start_or_drop_an_effect(
    store: Store, kind: str
) -> None:
    clock, calls, paying = Clock(), Calls(), threading.Event()

    def fail(item: str) -> None:
        paying.wait()
        clock.expire()
        raise OSError

    async def pay(item: str) -> None:
        calls.append(item)
        paying.set()
        await forever()

    async def each(ctx: Context, item: str) -> None:
        await ctx.step(item, fail if item == "bad" else pay, item)

    async def mapping(ctx: Context, input: list[str]) -> None:
        await ctx.map(each, input, concurrency=2, on_error="collect")

    node = chain("sub", Map(custom(each), 2, "collect")) if kind == "Map" else custom(mapping)
    result = await Job(chain("flow", node, timeout=LIMIT), store).run(["bad", "first", "second"])

    assert ([each.kind for each in result.interrupts], calls) == (["unknown_outcome"], ["first"])


async def test_a_timeout_stops_all_the_nodes_of_a_subgraph_while_it_waits_for_a_thread(store: Store) -> None:
    clock, waiting, stopped = Clock(), threading.Event(), threading.Event()

    def hold(value: str) -> None:
        waiting.wait()
        clock.expire()
        assert stopped.wait(5)

    async def wait(value: str) -> None:
        try:
            waiting.set()
            await forever()
        finally:
            stopped.set()

    job = Job(chain("flow", beside("sub", hold=hold, wait=(wait, {"idempotent": True})), timeout=LIMIT), store)
    with pytest.raises(NodeTimeout):
        await job.run("in")

    assert [event.error for event in await job.events("node_end") if event.name == "hold"] == [None]


async def test_an_agent_stops_before_its_next_call_when_a_node_beside_it_fails(store: Store) -> None:
    working, failed = asyncio.Event(), asyncio.Event()

    async def work() -> None:
        working.set()
        await failed.wait()
        await settle()

    async def fail(value: str) -> None:
        await working.wait()
        failed.set()
        raise OSError

    agent: Agent = scripted(ToolCall("work", {}), "Done.", tools=[work])
    with pytest.raises(OSError):
        await Job(beside("flow", agent=agent, fail=fail), store).run("in")

    assert len(requests_of(agent)) == 1
