"""Hooks keep the promises through pauses, failures, timeouts, crashes and deploys."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager
from itertools import count

import pytest

from bide import (
    Agent,
    Context,
    IncompleteReply,
    Message,
    Middleware,
    Outcome,
    ParallelAgent,
    ReplayMismatch,
    Rerun,
    RunLost,
    Runner,
    RunNotFound,
    SequentialAgent,
    ToolCall,
    Toolset,
    tool,
)
from bide.compose import Chain
from bide.events import ModelEnd
from bide.messages import Usage
from bide.stores import MemoryStore
from bide.testing import ScriptedModel
from tests.agents.hooks import PAY, always, assert_paired, caller, passing, paying
from tests.promises.trials import WatchedStore
from tests.support import Crash, answer, custom, events_of, scripted

SUBJECTS = ["agent", "model", "tool"]


async def stored_events(runner, run_id):
    return [event async for event in runner.events(run_id)]


@pytest.mark.parametrize("subject", SUBJECTS)
async def test_a_hook_pauses_before_and_after_its_call_and_nothing_repeats(store, subject):
    async def wrap(ctx, value, call_next):
        ctx.state["n"] = ctx.state.get("n", 0) + 1
        await ctx.step("log", log.append, "in")
        ctx.interrupt("Before?")
        result = await call_next(value)
        await ctx.step("log", log.append, "out")
        ctx.interrupt("After?")
        return result

    log, paid = [], []
    agent = scripted(PAY, "Done.", tools=[paying(paid)], middleware=[Middleware(**{f"wrap_{subject}": wrap})])
    runner, times = Runner(agent, store=store), 2 if subject == "model" else 1
    result = await runner.run("Go.")
    for info in ["Before?", "After?"] * times:
        assert [(each.info, each.path) for each in result.interrupts] == [(info, ("agent",))]
        result = await answer(runner, result, None)
    assert (result.output, result.state, paid, log) == ("Done.", {"n": times}, [5], ["in", "out"] * times)
    assert_paired(await stored_events(runner, result.run_id))


async def test_hooks_do_not_run_again_for_what_had_finished(store):
    seen = []
    hooks = Middleware(
        before_model=lambda ctx, request: seen.append("model"), before_tool=lambda ctx, call: seen.append(call.name)
    )
    tools = [paying([], confirm=True), paying([], name="tip")]
    runner = Runner(caller([PAY, ToolCall("tip", {"amount": 1})], tools=tools, middleware=[hooks]), store=store)
    await answer(runner, await runner.run("Go."), True)
    assert seen == ["model", "pay", "tip", "pay", "model"]


@pytest.mark.parametrize("subject", SUBJECTS)
@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize("error", [KeyError, Crash])
async def test_a_hook_that_fails_or_crashes_leaves_a_run_that_goes_on_with_nothing_repeated(subject, when, error):
    def fail_once(*arguments):
        if errors:
            raise errors.pop()

    paid, errors = [], [error]
    agent = scripted(PAY, "Done.", tools=[paying(paid)], middleware=[Middleware(**{f"{when}_{subject}": fail_once})])
    runner = Runner(agent, store="memory")
    with pytest.raises(error):
        await runner.run("Go.", run_id="r")
    result = await runner.resume("r")
    assert (result.output, paid, result.usage.input_tokens) == ("Done.", [5], 4)


class Clock:
    """Time runs out when the work says so."""

    timeout, is_running = None, False

    @asynccontextmanager
    async def limit(self):
        async with asyncio.timeout(None) as self.timeout:
            self.is_running = True
            try:
                yield
            finally:
                self.is_running = False

    def expire(self):
        self.timeout.reschedule(0)

    async def hang(self):
        self.expire()
        await asyncio.Event().wait()

    def retrying(self, subject, ask=False):
        async def wrap(ctx, value, call_next):
            try:
                async with self.limit():
                    result = await call_next(value)
            except TimeoutError:
                await ctx.step("note", int)
                result = await call_next(value)
            await ctx.step("done", int)
            if ask:
                ctx.interrupt("Fine?")
            return result

        return Middleware(**{f"wrap_{subject}": wrap})


def hanging_pay(clock, paid, **options):
    @tool(**options)
    async def pay(amount: int) -> str:
        paid.append(amount)
        return await clock.hang() if len(paid) == 1 else "Paid again."

    return pay


@pytest.mark.parametrize("subject", ["agent", "tool"])
@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(("decision", "output"), [(Outcome("Paid."), "Paid."), (Rerun(), "Paid again.")])
async def test_a_retry_after_a_timeout_asks_before_it_repeats_an_effect(subject, nested, decision, output):
    clock, paid = Clock(), []
    agent = caller(PAY, name="payer", tools=[hanging_pay(clock, paid)])
    if nested:
        agent = caller(ToolCall("payer", {"request": "Pay."}), tools=[agent.as_tool()])
    runner = Runner(agent.copy(middleware=[clock.retrying(subject)]), store="memory")
    paused = await runner.run("Go.")
    assert [(each.kind, each.args) for each in paused.interrupts] == [("unknown_outcome", {"amount": 5})]
    assert paid == [5]
    assert (await answer(runner, paused, decision)).output == output
    assert len(paid) == 1 + isinstance(decision, Rerun)


@pytest.mark.parametrize("subject", ["agent", "tool"])
@pytest.mark.parametrize("reaction", ["raise", "return"])
async def test_a_timeout_in_another_task_hides_no_effect_whatever_the_hook_does_next(subject, reaction):
    async def pay(amount: int):
        begun.set()
        await asyncio.Event().wait()

    async def wrap(ctx, value, call_next):
        task = asyncio.create_task(call_next(value))
        await begun.wait()
        if reaction == "raise":
            await asyncio.wait_for(task, 0)
        task.cancel()
        return "Too slow."

    begun = asyncio.Event()
    agent = caller(PAY, tools=[pay], middleware=[Middleware(**{f"wrap_{subject}": wrap})])
    assert [each.kind for each in (await Runner(agent, store="memory").run("Go.")).interrupts] == ["unknown_outcome"]


@pytest.mark.parametrize("subject", ["agent", "tool"])
async def test_an_idempotent_tool_that_timed_out_is_retried_and_a_replay_sees_the_same_timeout(store, subject):
    clock, paid = Clock(), []
    tools = [hanging_pay(clock, paid, idempotent=True)]
    runner = Runner(scripted(PAY, PAY, "A", "B", tools=tools, middleware=[clock.retrying(subject, True)]), store=store)
    result = await runner.run("Go.")
    while result.interrupts:
        result = await answer(runner, result, None)
    assert (result.output, len(paid)) == ("A", 2 if subject == "agent" else 3)
    assert_paired(await stored_events(runner, result.run_id))


@pytest.mark.parametrize("subject", SUBJECTS)
async def test_work_that_a_hook_gave_up_on_is_not_taken_up_again_by_a_resume(store, subject):
    async def reply(request):
        if len(payer.model.requests) == 1:
            await clock.hang()
        return "Done." if request.messages[-1].role == "tool" else PAY

    clock, paid = Clock(), []
    hooks = [clock.retrying(subject, ask=True)]
    agent = payer = Agent("payer", model=always(reply), description="Pays.", tools=[paying(paid)], middleware=hooks)
    if subject == "tool":
        tools = [payer.copy(middleware=[]).as_tool()]
        agent = caller(ToolCall("payer", {"request": "Pay."}), tools=tools, middleware=hooks)
    runner = Runner(agent, store=store)
    result = await runner.run("Go.")
    while result.interrupts:
        result = await answer(runner, result, None)
    assert (result.output, paid, len(payer.model.requests)) == ("Done.", [5], 3)
    assert_paired(await stored_events(runner, result.run_id))


@pytest.mark.parametrize("subject", SUBJECTS)
async def test_a_timeout_that_failed_the_run_is_tried_again_by_a_resume(subject):
    async def wrap(ctx, value, call_next):
        async with clock.limit():
            return await call_next(value)

    clock = Clock()
    replies = [lambda request: clock.hang()] * (subject != "tool") + [PAY, "Done."]
    tools = [hanging_pay(clock, [] if subject == "tool" else [0], idempotent=True)]
    runner = Runner(scripted(*replies, tools=tools, middleware=[Middleware(**{f"wrap_{subject}": wrap})]))
    async with runner:
        with pytest.raises(TimeoutError):
            await runner.run("Go.", run_id="r")
        assert (await runner.resume("r")).output == "Done."


@pytest.mark.parametrize("subject", ["agent", "tool"])
async def test_a_timeout_that_comes_while_the_result_is_stored_keeps_that_result(subject):
    async def at_write(owner):
        if paid and not clock.timeout.expired():
            await clock.hang()

    clock, paid = Clock(), []
    agent = caller(PAY, tools=[paying(paid)], middleware=[clock.retrying(subject)])
    result = await Runner(agent, store=WatchedStore(MemoryStore(), at_write)).run("Go.")
    assert (result.output, paid) == ("Paid 5.", [5])


async def test_a_sync_tool_keeps_its_result_but_does_not_swallow_the_timeout_around_its_agent():
    async def expire():
        clock.expire()
        while not clock.timeout.expired():
            await asyncio.sleep(0)

    def pay(amount: int):
        asyncio.run_coroutine_threadsafe(expire(), loop).result()
        return "Paid."

    clock, loop = Clock(), asyncio.get_running_loop()
    running = Runner(caller(PAY, tools=[pay], middleware=[clock.retrying("agent")]), store="memory").run("Go.")
    assert "note" in [event.name for event in await events_of(running) if event.type == "step_end"]
    assert (await running).output == "Paid."


async def test_gathered_calls_take_turns_so_that_a_resume_cannot_swap_them(store):
    async def split(ctx, call, call_next):
        return await asyncio.gather(*(call_next(ToolCall("pay", {"amount": amount})) for amount in (2, 3)))

    async def dawdle(ctx, call):
        for _ in range(10 * (call.arguments["amount"] == slow)):
            await asyncio.sleep(0)

    paid, slow = [], 2
    hooks = [Middleware(wrap_tool=split), Middleware(before_tool=dawdle)]
    runner = Runner(caller(PAY, tools=[paying(paid, confirm=True)], middleware=hooks), store=store)
    result, slow = await runner.run("Go."), 3
    while result.interrupts:
        result = await answer(runner, result, True)
    assert (result.output, paid) == ('["Paid 2.","Paid 3."]', [2, 3])


async def resume_with(store, agent, paused, value=True, *plugins):
    answers = {each.id: value for each in paused.interrupts}
    return await Runner(agent, store=store, middleware=plugins).resume(paused.run_id, answers)


def auditing(log):
    async def audit(ctx, *values):
        await ctx.step("audit", log.append, ctx.agent.name)

    return Middleware(**{f"{when}_{subject}": audit for when in ("before", "after") for subject in SUBJECTS})


@pytest.mark.parametrize("added", [True, False])
@pytest.mark.parametrize("kind", ["agent", "sequence", "parallel", "graph"])
async def test_a_deploy_can_add_or_remove_middleware_that_takes_steps_while_a_run_is_paused(added, kind):
    paid, store, plugins = [], MemoryStore(), [auditing([])]
    agent = caller(PAY, PAY, tools=[paying(paid, confirm=True)])
    root = {
        "agent": agent,
        "sequence": SequentialAgent("all", [agent]),
        "parallel": ParallelAgent("all", [agent]),
        "graph": Chain("all").append(agent).compile(),
    }[kind]
    result = await Runner(root, store=store, middleware=[] if added else plugins).run("Go.")
    for _ in range(2):
        result = await resume_with(store, root, result, True, *plugins * added)
    assert (result.status, paid, result.usage.input_tokens) == ("completed", [5, 5], 9)


async def test_a_custom_agent_checks_the_steps_of_its_hooks_like_its_own():
    async def ask(ctx, input):
        return ctx.interrupt("Well?")

    store, agent = MemoryStore(), custom(ask)
    paused = await Runner(agent, store=store).run("Go.")
    with pytest.raises(ReplayMismatch):
        await resume_with(store, agent, paused, "Yes.", auditing([]))
    assert (await Runner(agent, store=store).resume(paused.run_id)).output == "Yes."


async def test_a_model_call_that_was_cut_off_passes_new_middleware_and_is_billed_once():
    def crash(request):
        raise Crash

    store, agent = MemoryStore(), scripted(crash, "Hi.")
    with pytest.raises(Crash):
        await Runner(agent, store=store).run("Go.", run_id="r")
    runner = Runner(agent, store=store, middleware=[Middleware(after_model=lambda ctx, request, reply: "Hello.")])
    result, events = await runner.resume("r"), await stored_events(runner, "r")
    assert (result.output, result.usage.input_tokens) == ("Hello.", 1)
    assert sum(event.usage.input_tokens for event in events if isinstance(event, ModelEnd)) == 1
    assert_paired(events)


async def test_a_hook_that_now_skips_a_call_which_crashed_still_asks_for_its_outcome(store):
    def pay(amount: int):
        raise Crash

    agent, deny = caller(PAY, tools=[pay]), Middleware(before_tool=lambda ctx, call: "Denied.")
    with pytest.raises(Crash):
        await Runner(agent, store=store, middleware=[passing()]).run("Go.", run_id="r")
    paused = await Runner(agent, store=store, middleware=[deny]).resume("r")
    assert [each.kind for each in paused.interrupts] == ["unknown_outcome"]
    assert (await resume_with(store, agent, paused, Outcome("Paid."), deny)).output == "Denied."


class Shop:
    """A run whose hooks all take steps, call models, write state and pause. It crashes at one write."""

    def __init__(self, kind, point):
        self.store, self.effects = MemoryStore(), Counter()
        self.root, self._points, self._point = getattr(self, kind)(), count(), point
        self.crashed = self._dead = False

    def effect(self, ctx):
        if self._dead:
            raise Crash
        self.effects[ctx._here().step.address] += 1
        return "Done."

    def payer(self, name="payer"):
        @tool(confirm=lambda args: args["amount"] > 1)
        async def pay(amount: int, ctx: Context) -> str:
            return self.effect(ctx)

        return caller([PAY, ToolCall("pay", {"amount": 1})], name=name, tools=[Toolset(lambda ctx: [pay])])

    def nested(self):
        async def lead(ctx, input):
            return await ctx.run(boss)

        boss = caller(ToolCall("payer", {"request": "Pay."}), tools=[self.payer().as_tool()])
        return SequentialAgent("all", [custom(lead, sub_agents=[boss])])

    def graph(self):
        async def file(text: str, ctx: Context) -> str:
            return self.effect(ctx)

        return Chain("flow").append(always("Draft.")).append(tool(file)).compile()

    def plugin(self):
        async def wrap(ctx, value, call_next):
            async def log() -> str:
                return self.effect(ctx)

            await ctx.update("entries", lambda n: n + 1, 0)
            await ctx.step("log", log)
            result = await call_next(value)
            await ctx.generate(ScriptedModel("Fine."), [Message.user("Is it fine?")])
            if isinstance(result, Message):
                ctx.state["replies"] = ctx.state.get("replies", 0) + 1
                ctx.interrupt("Show it?")
            await ctx.step("log", log)
            return result

        return Middleware(wrap_agent=wrap, wrap_model=wrap, wrap_tool=wrap)

    async def _at_write(self, owner):
        if not self._dead and next(self._points) == self._point:
            self.crashed = self._dead = True
            await self.store.release(owner)
        if self._dead:
            raise RunLost("r")

    def _decide(self, question):
        return question.kind != "unknown_outcome" or (Outcome("Done.") if question.address in self.effects else Rerun())

    async def story(self):
        for _ in range(30):
            runner = Runner(self.root, store=WatchedStore(self.store, self._at_write), middleware=[self.plugin()])
            try:
                result = await runner.get("r")
            except RunNotFound:
                running = runner.run("Go.", run_id="r")
            else:
                if result.status == "completed":
                    assert_paired(await stored_events(runner, "r"))
                    return result.output, result.state, result.usage, [m.text for m in result.messages], self.effects
                running = runner.resume("r", {each.id: self._decide(each) for each in result.interrupts})
            try:
                await running
            except (RunLost, Crash):
                self._dead = False
        raise AssertionError("the run never ends")


@pytest.mark.parametrize("kind", ["payer", "nested", "graph"])
async def test_a_crash_before_or_after_any_commit_changes_nothing(kind):
    unbroken = await Shop(kind, None).story()
    assert set(unbroken[-1].values()) == {1}
    for point in count(step={"payer": 3, "nested": 11}.get(kind, 1)):  # The longer runs are sampled.
        shop = Shop(kind, point)
        assert await shop.story() == unbroken, point
        if not shop.crashed:
            break


@pytest.mark.parametrize("subject", SUBJECTS)
async def test_a_timeout_during_any_commit_repeats_no_effect_and_leaves_a_run_that_can_be_replayed(subject):
    async def at_write(owner):
        if next(points) == point and clock.is_running:
            clock.expire()
            while not clock.timeout.expired():
                await asyncio.sleep(0)

    for point in range(40):
        clock, paid, points = Clock(), [], count()
        agent = caller(PAY, tools=[paying(paid)], middleware=[clock.retrying(subject, ask=True)])
        runner = Runner(agent, store=WatchedStore(MemoryStore(), at_write))
        result = await runner.run("Go.")
        while result.interrupts:
            result = await runner.resume(result.run_id, {result.interrupts[0].id: None})
        assert result.status == "completed" and paid == [5] * ("Paid 5." in result.output), point
        assert_paired(await stored_events(runner, result.run_id))


@pytest.mark.parametrize("before", [[], [passing()]])
async def test_a_reply_that_failed_the_run_is_billed_once_and_asked_for_again(store, before):
    agent = scripted(Message("assistant", (), "length", Usage(100, 0)), "Hi.")
    with pytest.raises(IncompleteReply):
        await Runner(agent, store=store, middleware=before).run("Go.", run_id="r")
    result = await Runner(agent, store=store, middleware=[passing()]).resume("r")
    assert (result.output, result.usage.input_tokens) == ("Hi.", 101)
