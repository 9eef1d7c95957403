import asyncio
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from bide import Agent, Approve, Message, Middleware, ModelError, Runner, SequentialAgent, ToolCall, UsageError
from bide.compose import Chain, Map
from bide.messages import Text, Usage
from bide.middleware import Budget, BudgetExceeded, Price, Summarize
from bide.models import Failover
from bide.stores import MemoryStore
from bide.testing import ScriptedModel
from tests.middleware.talk import FETCH, PAY, Responder, crash, fetch, pay
from tests.mock_server import PATIENCE
from tests.support import Crash, answer, custom, events_of, scripted

PRICES = {"responder": Price(input=1000, output=4000, cached=100)}


def billing(block=FETCH, name: str = "responder") -> Responder:
    """Each call has 110 tokens, and costs 0.095."""
    return Responder(lambda request: Message("assistant", (block,), usage=Usage(100, 10, cached_tokens=50)), name)


def spent(result, key: str = "app:budget:total") -> tuple:
    return tuple(result.state[key][unit] for unit in ("calls", "tokens", "cost"))


@pytest.mark.parametrize(("unit", "limit", "higher"), [("calls", 2, 3), ("tokens", 220, 221), ("cost", 0.19, 0.2)])
async def test_reaching_a_limit_stops_the_run_until_it_is_raised(store, unit, limit, higher):
    model = billing()

    def runner(limit):
        budget = Budget(**{unit: limit}, prices=PRICES)
        return Runner(Agent("agent", model=model, tools=[fetch], middleware=[budget]), store=store)

    for attempt in runner(limit).run("go", run_id="r"), runner(limit).resume("r"):
        with pytest.raises(BudgetExceeded) as raised:
            await attempt
        assert (raised.value.unit, raised.value.spent, raised.value.limit, len(model.requests)) == (
            unit,
            limit,
            limit,
            2,
        )
    with pytest.raises(BudgetExceeded):
        await runner(higher).resume("r")
    assert len(model.requests) == 3


@pytest.mark.parametrize("given_to", ["agent", "runner", "both"])
@pytest.mark.parametrize("way", ["tool", "transfer", "generate", "map", "node", "summary"])
async def test_it_covers_every_request_inside_its_agent(way, given_to):
    model, budget = billing(), Budget(calls=4)
    own = [budget] if given_to != "runner" else []
    inner = Agent("inner", model=model, description="Works", tools=[fetch], middleware=own * (given_to == "both"))

    async def generating(ctx, input):
        while True:
            await ctx.generate(model, [Message.user("hi")])

    async def mapping(ctx, input):
        await ctx.map(lambda ctx, item: ctx.run(inner, item), "abcdefgh")

    if way == "summary":
        model = billing(Text("SUMMARY"))
    child = {
        "tool": scripted(ToolCall("inner", {"request": "go"}), tools=[inner.as_tool()]),
        "transfer": scripted(ToolCall("transfer_to_agent", {"agent_name": "inner"}), sub_agents=[inner]),
        "generate": custom(generating),
        "map": custom(mapping),
        "node": Chain("chain").append(lambda _: list("abcdefgh")).append(Map(model)).compile(),
        "summary": scripted(*[FETCH] * 9, tools=[fetch], middleware=[Summarize(model, max_messages=1)]),
    }[way]
    root = SequentialAgent("root", [child], middleware=own)
    with pytest.raises(BudgetExceeded):
        await Runner(root, store="memory", middleware=[budget] * (given_to != "agent")).run("go")
    assert len(model.requests) + len(getattr(getattr(child, "model", None), "requests", ())) == 4


async def test_each_agent_and_each_run_has_its_own_count_and_deltas_stay_live():
    agents = [scripted("a b", "c", name=name, middleware=[Budget(calls=1)]) for name in ("one", "two")]
    runner = Runner(SequentialAgent("root", agents), store="memory")
    for _ in range(2):
        events = await events_of(runner.run("go", session_id="s"))
        kinds = [each.type for each in events]
        assert events[-1].status == "completed" and kinds.index("text_delta") < kinds.index("model_end")


async def test_it_counts_real_requests_whatever_other_middleware_does():
    async def twice(ctx, request, call_next):
        await call_next(request)
        await call_next(request)
        return "replaced"

    middleware = [Budget(calls=9, prices=PRICES, per="app"), Middleware(wrap_model=twice)]
    result = await Runner(Agent("agent", model=billing(), middleware=middleware), store="memory").run("go")
    assert spent(result) == (2, 220, 0.19)


async def test_generate_under_a_budget_is_in_the_runs_usage_once():
    async def run(ctx, input):
        await ctx.generate(billing(Text("ok")), [Message.user("hi")])
        return len(ctx.model_calls)

    result = await Runner(custom(run), store="memory", middleware=[Budget(calls=1)]).run("go")
    assert (result.output, result.usage.input_tokens) == (1, 100)


async def test_a_pause_a_crash_and_a_failure_count_each_call_once(store):
    billed = ModelError("refused")
    billed.tokens = {"input_tokens": 1000}
    agent = scripted(PAY, crash, ModelError("down"), billed, "ok", tools=[pay], middleware=[Budget(calls=2, per="app")])
    runner = Runner(agent, store=store)
    with pytest.raises(Crash):
        await answer(runner, await runner.run("go", run_id="r"), Approve())
    for _ in range(2):
        with pytest.raises(ModelError):
            await runner.resume("r")
    result = await runner.resume("r")
    assert spent(result) == (2, result.usage.input_tokens + result.usage.output_tokens, 0) == (2, 1006, 0)


@pytest.mark.parametrize("commits", range(1, 12))
async def test_a_crash_at_any_commit_loses_and_repeats_no_charge(commits):
    class Dying(MemoryStore):
        left = commits

        async def append(self, *args):
            self.left -= 1
            if self.left == 0:
                raise Crash
            return await super().append(*args)

    model = Responder(
        lambda request: Message(
            "assistant", (Text("ok"), FETCH)[: 1 + (len(request.messages) < 4)], usage=Usage(100, 10)
        )
    )
    runner = Runner(Agent("agent", model=model, tools=[fetch], middleware=[Budget(calls=3, per="app")]), store=Dying())
    with pytest.raises(Crash):
        await runner.run("go", run_id="r")
    assert spent(await runner.resume("r")) == (3, 330, 0)


async def test_a_tenant_has_its_own_count_in_one_key_which_begins_anew_each_period(store):
    now = datetime(2030, 1, 31, 23, tzinfo=UTC)
    budget = Budget(calls=1, per=lambda ctx: ctx.deps, period="day", clock=lambda: now)
    runner = Runner(Agent("agent", model=billing(Text("ok"))), store=store, middleware=[budget])
    await runner.run("go", deps="acme")
    await runner.run("go", deps="globex")
    with pytest.raises(BudgetExceeded, match=r"acme.*after 2030-01-31"):
        await runner.run("go", deps="acme", run_id="r")
    now += timedelta(hours=1)
    result = await runner.resume("r", deps="acme")
    assert sorted(result.state) == ["app:budget:day:acme", "app:budget:day:globex"]
    assert spent(result, "app:budget:day:acme") == (1, 110, 0)
    now -= timedelta(hours=1)
    with pytest.raises(BudgetExceeded):
        await runner.run("go", deps="acme")
    with pytest.raises(UsageError, match="must return a name"):
        await runner.run("go")


async def test_concurrent_runs_of_a_user_get_exactly_the_limit(store):
    runner = Runner(Agent("agent", model=billing(Text("ok"))), store=store, middleware=[Budget(calls=7, per="user")])
    ends = await asyncio.gather(*[runner.run("go", user_id="u1") for _ in range(20)], return_exceptions=True)
    assert sum(isinstance(end, BudgetExceeded) for end in ends) == 13
    assert spent(await runner.run("go", user_id="u2"), "user:budget:total") == (1, 110, 0)


WORKER = """
import sys
from bide import Agent, Runner
from bide.middleware import Budget, BudgetExceeded
from bide.testing import ScriptedModel
agent = Agent("agent", model=ScriptedModel(*["ok"] * 60), middleware=[Budget(calls=60, per="app")])
runner = Runner(agent)
print(flush=True), input()
try:
    while True:
        runner.run_sync("go")
except BudgetExceeded:
    print(len(agent.model.requests))
"""


async def test_processes_share_one_count():
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", WORKER], **pipes) as one, subprocess.Popen(one.args, **pipes) as two:
        one.stdout.readline(), two.stdout.readline()
        for worker in one, two:
            print(file=worker.stdin, flush=True)
        assert sum(int(worker.communicate(timeout=PATIENCE)[0]) for worker in (one, two)) == 60
    async with Runner(custom(lambda ctx, input: asyncio.sleep(0))) as runner:
        assert spent(await runner.run("look")) == (60, 120, 0)


async def test_a_model_without_a_price_is_refused_before_any_call_and_failover_pays_who_replied(store):
    down, backup = ScriptedModel(ModelError("down")), billing(Text("ok"))
    agent = Agent("agent", model=Failover(down, backup))
    with pytest.raises(UsageError, match="no price for the model 'ScriptedModel'"):
        await Runner(agent, store=store, middleware=[Budget(cost=1, prices=PRICES)]).run("go", run_id="r")
    assert not down.requests
    budget = Budget(cost=1, prices=PRICES | {"ScriptedModel": Price(9999, 9999)}, per="app")
    assert spent(await Runner(agent, store=store, middleware=[budget]).resume("r")) == (1, 110, 0.095)


async def test_a_server_that_reports_no_usage_is_charged_by_estimate():
    agent = Agent("agent", model=Responder(lambda request: "x" * 40), middleware=[Budget(tokens=999, per="app")])
    assert spent(await Runner(agent, store="memory").run("x" * 400)) == (1, 110, 0)


async def test_two_budgets_on_one_count_are_refused_unless_named():
    with pytest.raises(UsageError, match="give one a name"):
        await Runner(scripted("ok", middleware=[Budget(calls=9), Budget(tokens=99)]), store="memory").run("go")
    await Runner(scripted("ok", middleware=[Budget(calls=1), Budget(calls=1, name="other")]), store="memory").run("go")


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"calls": -1},
        {"cost": 1},
        {"cost": float("nan"), "prices": PRICES},
        {"cost": 1, "prices": {"m": (1, 2)}},
        {"calls": 1, "per": "acme"},
        {"calls": 1, "period": "year"},
    ],
)
def test_a_budget_that_would_not_hold_is_refused(options):
    with pytest.raises(UsageError):
        Budget(**options)
