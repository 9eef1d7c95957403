"""Plan, carry out the first step, plan again, and so on until there is an answer."""

import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any

from pydantic import BaseModel, Field, PydanticUserError, TypeAdapter, ValidationError
from pydantic_core import to_jsonable_python

from bide import (
    Agent,
    BaseAgent,
    Context,
    InvalidOutput,
    Message,
    Middleware,
    Model,
    ModelRequest,
    Settings,
    Tool,
    ToolError,
    Toolset,
    TooManyTurns,
    UsageError,
    tool,
)
from bide.messages import Media, as_texts

_TRIES = 3


class Plan(BaseModel):
    steps: list[str] = Field(min_length=1, description="What is left to do, in order.")


@dataclass(frozen=True, kw_only=True)
class PlanPrompts:
    """`execute` and `replan` are filled by `str.format` with `goal`, `plan`, `results` and `step`."""

    planner: str = (
        "Break the user's latest request into as few steps as will do, in order. Whoever carries out a step can't see "
        "this conversation, so put every name, number and constraint that it needs into the step."
    )
    executor: str = "You carry out one step of a plan. Do only that step, then report what you did and found."
    replanner: str = (
        "You review the work toward a goal, and call exactly one tool. If the results are enough to answer, or the "
        "goal can't be reached, call `respond`. Otherwise call `plan` with only the steps that remain."
    )
    execute: str = "Goal: {goal}\n\nPlan: {plan}\n\nDone so far: {results}\n\nNow carry out only this step: {step}"
    replan: str = "Goal: {goal}\n\nPlan before the latest step: {plan}\n\nDone so far: {results}"
    plan_tool: str = "Go on with these steps. Leave out those that are done."
    respond_tool: str = "Finish, with `response` as the whole answer to the user."
    must_decide: str = "Reply by calling exactly one tool, either `plan` or `respond`."


class PlanExecute(BaseAgent):
    """Keeps `plan` and `executed_steps` in state, and outputs the replanner's response.

    Args:
        model: For each role that is not given.
        tools: Those of the executor.
        planner: A model, or an agent that outputs a plan. It sees the conversation.
        executor: A model, or an agent. It sees only the `execute` prompt.
        replanner: A model, or an agent that outputs a plan or `{"response": …}`. It sees only the `replan` prompt.
        plan_type: A pydantic model, dataclass or TypedDict with a list named `steps`.
        max_rounds: The most steps that are carried out.
    """

    def __init__(
        self,
        name: str,
        *,
        model: Model | str | None = None,
        tools: Sequence[Tool | Toolset | Callable[..., Any]] = (),
        planner: BaseAgent | Model | str | None = None,
        executor: BaseAgent | Model | str | None = None,
        replanner: BaseAgent | Model | str | None = None,
        plan_type: Any = Plan,
        prompts: PlanPrompts = PlanPrompts(),
        max_rounds: int = 10,
        description: str = "",
        middleware: Sequence[Middleware] = (),
    ) -> None:
        def role(title: str, given: BaseAgent | Model | str | None, **options: Any) -> BaseAgent:
            if isinstance(given, BaseAgent):
                return given
            if (chosen := given or model) is None:
                raise UsageError(f"{name!r} has no {title}. Pass model= or {title}=.")
            return Agent(f"{name}_{title}", model=chosen, instruction=getattr(prompts, title), **options)

        if tools and isinstance(executor, BaseAgent):
            raise UsageError(f"{name!r} has an executor of your own, so give the tools to that.")
        if max_rounds < 1:
            raise UsageError(f"max_rounds of {name!r} must be 1 or more.")
        self.prompts, self.max_rounds, self._format = prompts, max_rounds, _PlanFormat(plan_type)
        try:
            for template in prompts.execute, prompts.replan:
                template.format(goal="", plan="", results="", step="")
        except (LookupError, ValueError) as error:
            raise UsageError(f"A prompt of {name!r} can hold only goal, plan, results and step: {error}") from None
        forced = Settings(tool_choice="required")
        roles = [
            role("planner", planner, output_type=plan_type),
            role("executor", executor, tools=tools),
            role("replanner", replanner, settings=forced, middleware=[_Decide(self._format, prompts)]),
        ]
        super().__init__(name, description, roles, middleware=middleware)

    async def run(self, ctx: Context[Any], input: Any) -> Any:
        planner, executor, replanner = self.sub_agents
        goal, media = _goal_of(input)
        results: list[dict[str, Any]] = []

        async def ask(agent: BaseAgent, template: str) -> Any:
            values = {"goal": goal, "plan": plan, "results": results, "step": plan["steps"][0]}
            prompt = template.format_map({key: _as_text(value) for key, value in values.items()})
            return _as_json(await ctx.run(agent, [prompt, *media] if media else prompt, include_history=False))

        ctx.state.update(plan=None, executed_steps=[])
        ctx.state["plan"] = plan = self._plan_of(planner, _as_json(await ctx.run(planner)))
        for _ in range(self.max_rounds):
            results.append({"step": plan["steps"][0], "result": await ask(executor, self.prompts.execute)})
            ctx.state["executed_steps"] = list(results)
            decision = await ask(replanner, self.prompts.replan)
            if isinstance(decision, dict) and decision.get("response") is not None:
                ctx.state["plan"] = plan | {"steps": []}
                return decision["response"]
            ctx.state["plan"] = plan = self._plan_of(replanner, decision)
        raise TooManyTurns(
            f"{self.name!r} hit its limit: it had no answer after {self.max_rounds} rounds. "
            "Raise max_rounds and resume."
        )

    def _plan_of(self, agent: BaseAgent, output: Any) -> dict[str, Any]:
        try:
            return self._format.checked(output)
        except ValueError as error:
            raise InvalidOutput(f"The output of {agent.name!r} is no plan ({error}): {output!r:.200}") from None


class _PlanFormat:
    def __init__(self, plan_type: Any) -> None:
        try:
            self._adapter = TypeAdapter(plan_type)
            self.schema = self._adapter.json_schema()
        except PydanticUserError as error:
            raise UsageError(f"{plan_type!r:.100} can't be a plan_type: {error.message}") from None
        fields = self.schema.get("properties", {})
        if fields.get("steps", {}).get("type") != "array" or "response" in fields:
            raise UsageError(f"A plan_type needs a list named `steps` and no `response`, unlike {plan_type!r:.100}.")

    def checked(self, data: Any) -> dict[str, Any]:
        """The plan as JSON data, with its defaults. Raises `ValueError`."""
        try:
            plan: dict[str, Any] = _as_json(self._adapter.validate_json(_as_text(data)))
        except ValidationError as error:
            problems = (": ".join([*map(str, each["loc"]), each["msg"]]) for each in error.errors())
            raise ValueError("; ".join(problems)) from None
        if not plan["steps"]:
            raise ValueError("steps: the list is empty")
        return plan


class _Decide(Middleware):
    """Gives the replanner its two tools, and holds it to them, since some servers ignore `tool_choice`."""

    changes_output = False

    def __init__(self, format: _PlanFormat, prompts: PlanPrompts) -> None:
        async def plan(**fields: Any) -> dict[str, Any]:
            try:
                return format.checked(fields)
            except ValueError as error:
                raise ToolError(str(error)) from None

        async def respond(response: str) -> dict[str, str]:
            return {"response": response}

        self._reminder = Message.user(prompts.must_decide)
        self.tools = [
            Tool.from_schema("plan", prompts.plan_tool, format.schema, plan, return_directly=True, replayed=True),
            tool(respond, description=prompts.respond_tool, return_directly=True, replayed=True),
        ]

    async def wrap_model(
        self, ctx: Context[Any], request: ModelRequest, call_next: Callable[[ModelRequest], Awaitable[Message]]
    ) -> Message:
        reminded = request.replace(messages=[*request.messages, self._reminder])
        for attempt in range(_TRIES):
            reply = await call_next(reminded if attempt else request)
            if (called := [call.name for call in reply.tool_calls]) in (["plan"], ["respond"]):
                return reply
        raise InvalidOutput(
            f"{ctx.agent.name!r} must call either `plan` or `respond`, and didn't in {_TRIES} replies. "
            f"The last was {called or reply.text!r:.200}. Resume to ask again."
        )


def _goal_of(input: Any) -> tuple[Any, list[Media]]:
    if isinstance(input, list) and input and isinstance(input[0], Message):
        asked = [message for message in input if message.role == "user"][-1:]
        return "".join(message.text for message in asked), [each for message in asked for each in message.media]
    return input, []


def _as_json(output: Any) -> Any:
    return to_jsonable_python(as_texts(output), by_alias=True, bytes_mode="base64")


def _as_text(data: Any) -> str:
    return data if isinstance(data, str) else json.dumps(data, ensure_ascii=False)
