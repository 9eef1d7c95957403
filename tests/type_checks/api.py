"""Never run: `mypy --strict` checks it as it would a user's code. An ignored line is a mistake that must be caught."""

from collections.abc import AsyncIterator, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import Any, Literal, assert_type

from pydantic import BaseModel

from bide import (
    Agent,
    Approve,
    BaseAgent,
    Context,
    Event,
    Image,
    Interrupt,
    LoopAgent,
    Message,
    Outcome,
    ParallelAgent,
    Reject,
    Rerun,
    Result,
    Runner,
    SequentialAgent,
    Settings,
    Tool,
    ToolCall,
    tool,
)
from bide.compose import START, Chain, From, Graph, Workflow
from bide.events import Interrupted, MessageEvent, RunEnd, TextDelta, ToolEnd
from bide.models import Failover, OpenAIChat, ToolSpec
from bide.testing import ScriptedModel
from bide.tools import ask_user, exit_loop


@tool(confirm=lambda args: args["amount"] > 5000)
def pay(vendor: str, amount: float, ctx: Context) -> str:
    ctx.state["paid"] = amount
    return f"Paid {vendor}."


buyer = Agent("buyer", model="openai:gpt-5", instruction="You buy for {team}.", tools=[pay])


async def an_agent_that_asks_first() -> None:
    async with Runner(buyer) as runner:
        result = await runner.run("Pay Acme 25000", run_id="po-1", state={"team": "ops"})
        assert result.status == "paused"

    async with Runner(buyer) as runner:
        [question] = (await runner.get("po-1")).interrupts
        async for event in runner.resume("po-1", {question.id: Approve()}):
            print(event.path, event.type)


async def runs(runner: Runner) -> None:
    run = await runner.run([Message.user("Hi")], listeners=[print, by_class], if_busy="replace").start()
    assert_type(await run, Result)
    await run.cancel(when="after_tools", timeout=5)
    await runner.resume("r", {"a": Approve(args={}), "b": Reject("No"), "c": Rerun(), "d": Outcome(1), "e": True})
    assert_type(runner.run_sync("Hi", session_id="s"), Result)
    assert_type(runner.resume_sync("r", {"a": True}, by="ann").usage.input_tokens, int)
    async for event in runner.events("r", after=3):
        assert_type(event.time, datetime)

    await run.cancel(when="soon")  # type: ignore[arg-type]
    runner.run_sync("Hi", sesion_id="s")  # type: ignore[call-arg]
    assert (await run).status == "done"  # type: ignore[comparison-overlap]


def by_type(event: Event) -> None:
    if event.type == "text_delta":
        assert_type(event, TextDelta)
    elif event.type in ("reasoning_delta", "tool_delta"):
        assert_type(event.text, str)
    else:
        print(event.text)  # type: ignore[union-attr]


async def by_class(event: Event) -> None:
    match event:
        case TextDelta(text):
            assert_type(text, str)
        case MessageEvent(message=message, final=True):
            assert_type(message, Message)
        case ToolEnd(call=call):
            assert_type(call, ToolCall)
        case Interrupted(interrupt):
            assert_type(interrupt, Interrupt)
        case RunEnd(status="failed", error=error):
            assert_type(error, str | None)
            event.error = None  # type: ignore[misc]


@dataclass
class Deps:
    rate: float


class Booking(BaseModel):
    seat: str


def reserve(seat: str) -> Booking:
    return Booking(seat=seat)


async def fetch(url: str) -> bytes:
    return url.encode()


async def price(ctx: Context[Deps], seat: str) -> float:
    return ctx.deps.rate * len(seat)


async def over_limit(args: dict[str, Any], ctx: Context[Deps]) -> bool:
    return len(args) > ctx.deps.rate


@tool(name="book", confirm=over_limit, idempotent=True, timeout=10)
async def book(seats: list[str], ctx: Context[Deps]) -> None:
    assert_type(ctx.deps, Deps)
    assert_type(ctx.idempotency_key, str)
    assert_type(ctx.interrupt("Which?", answer=Booking), Booking)
    assert_type(ctx.interrupt("Which?", answer=list[int]), list[int])
    assert_type(ctx.interrupt("Anything?"), Any)
    ctx.interrupt("Which?", answer=Literal["a", "b"])
    ctx.interrupt("How many?", answer=int | None)
    assert_type(await ctx.step("reserve", reserve, "4A"), Booking)
    assert_type(await ctx.step("fetch", fetch, "/", idempotent=True), bytes)
    assert_type(await ctx.map(price, seats), list[float])
    assert_type(await ctx.map(price, seats, on_error="collect"), list[float | Exception])

    await ctx.map(price, [1])  # type: ignore[arg-type]
    await ctx.step("reserve", reserve, 4)  # type: ignore[arg-type]


@tool
async def count(up_to: int) -> AsyncIterator[str]:
    yield str(up_to)


def a_decorated_function_keeps_its_signature(ctx: Context) -> None:
    assert_type(pay("Acme", 5, ctx), str)
    pay(5, 5, ctx)  # type: ignore[arg-type]


class Till(Tool):
    name = "till"
    confirm = True
    timeout = 5

    async def run(self, amount: int, ctx: Context[Deps]) -> float:
        return amount * ctx.deps.rate


class CarefulTill(Tool):
    def confirm(self, args: dict[str, Any]) -> bool:
        return bool(args)

    def run(self, amount: int) -> None: ...


class Shop:
    @tool(idempotent=True)
    def stock(self, sku: str) -> int:
        return len(sku)


class Echo:
    async def generate(
        self, messages: Sequence[Message], *, tools: Sequence[ToolSpec] = (), settings: Settings | None = None
    ) -> Message:
        return Message.assistant(messages[-1].text)


class Reviewer(BaseAgent):
    async def run(self, ctx: Context[Deps], input: str) -> Booking:
        return await ctx.step("reserve", reserve, await ctx.run(self.sub_agents[0], input))


def rules(ctx: Context[Deps]) -> str:
    return f"The rate is {ctx.deps.rate}."


weather = Tool.from_schema("weather", "The forecast.", {"type": "object"}, fetch, idempotent=True)
tools: list[Tool] = [book, count, Till(), CarefulTill(), Shop().stock, weather, ask_user, exit_loop, buyer.as_tool()]
clerk = Agent("clerk", model=Echo(), instruction=rules, tools=[reserve, *tools], tool_errors="show")
actor = Agent("actor", model=ScriptedModel("Hi", ToolCall("pay", {}), ["Hi", ToolCall("pay")], lambda _: "Hi"))
team = SequentialAgent("team", [ParallelAgent("both", [clerk, actor]), LoopAgent("loop", [buyer], max_iterations=3)])
Runner(Reviewer("reviewer", sub_agents=[team]), store="memory", deps=Deps(1.5))

tool(reserve, confrim=True)  # type: ignore[call-overload]
Agent("clerk", model=Echo(), tool_errors="hide")  # type: ignore[arg-type]


async def models() -> None:
    model = OpenAIChat("gpt-5", max_retries=2, timeout=30)
    reply = await model.generate([Message.system("Be brief."), Message.user("Hi")], tools=[])
    assert_type(reply.tool_calls[0].arguments, dict[str, Any])
    async with model.stream([Message.user("Hi")]) as stream:
        async for delta in stream:
            by_type(delta)
        assert_type(await stream.reply(), Message)


async def typed_answers(ctx: Context) -> None:
    booker = Agent("booker", model=Failover("openai:gpt-5", Echo()), output_type=Booking)
    assert_type((await Runner(booker).run(["Book this:", Image.from_path("ticket.png")])).output, Booking)
    assert_type(Runner(booker).run_sync("Book", settings=Settings(seed=1)).output, Booking)
    assert_type((await Runner(booker).get("r")).output, Booking)
    assert_type(await ctx.run(booker), Booking)
    assert_type(await ctx.run(Agent("lister", model=Echo(), output_type=list[Booking])), list[Booking])
    assert_type(await ctx.run(Agent("finder", model=Echo(), output_type=Booking | None)), Booking | None)
    SequentialAgent("mixed", [booker, clerk])
    OpenAIChat("gpt-5", retry_if=lambda attempt: attempt.error.status == 429, reject_if=lambda a: not a.reply.text)


async def typed_graphs(ctx: Context, letters: AsyncIterator[str]) -> None:
    flow = Graph("book", output_type=Booking).add_node("reserve", reserve, retries=2).compile()
    assert_type(await flow.invoke("4A"), Booking)
    assert_type(await flow.collect(letters, deps=Deps(1)), Booking)
    assert_type((await Runner(flow).run("4A")).output, Booking)
    assert_type(await ctx.run(flow), Booking)
    assert_type(await Chain("all", output_type=list[Booking]).append(flow).compile().invoke("4A"), list[Booking])
    assert_type(await Workflow("some", output_type=int | None).set_output(From(START)).compile().invoke(1), int | None)
    assert_type(await Chain("untyped").append(reserve).compile().invoke("4A"), Any)

    Chain("typo").append(reserve, retrys=2)  # type: ignore[call-arg]
    await flow.collect(["4", "A"])  # type: ignore[arg-type]
