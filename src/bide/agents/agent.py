"""The model agent: ask the model, run the tools that it calls, and ask again."""

import copy
from collections.abc import Sequence
from typing import Any, Literal, Self

from msgspec.structs import replace
from typing_extensions import TypeForm

from bide.agents.asking import model_step
from bide.agents.base import BaseAgent, T_co
from bide.agents.calls import Calls, ToolErrors
from bide.agents.conversation import ANSWER_TOOL, MAX_RESULT_CHARS, TRANSFER_TOOL, AsContext
from bide.agents.dialogue import Dialogue
from bide.agents.instructions import Instruction
from bide.agents.middleware import Middleware
from bide.agents.output import OutputType
from bide.agents.payloads import TURN, CallOutcome, Input
from bide.agents.toolbox import GivenTools, tools_by_name, toolsets_in
from bide.context import Actions, Context
from bide.engine.state import check_key
from bide.errors import InvalidOutput, TooManyTurns, UnstorableValue, UsageError
from bide.messages import ToolCall
from bide.models import Model, Settings, resolve_model
from bide.tools import Toolset
from bide.values import PLAIN, as_text, check_plain, decode, describe


class Agent(BaseAgent[T_co]):
    """An agent that a model drives.

    Args:
        name: Unique in its tree.
        model: A model, or a string such as `"openai:gpt-5"`.
        instruction: Text in which `{key}` and `{key?}` are filled from state, or a function of the context.
        description: What it is for, as other agents' models read it.
        tools: Typed functions, `Tool`s and `Toolset`s.
        sub_agents: Agents that it can transfer to.
        middleware: Code around it and its calls. The first is outermost.
        output_type: The type of its answer, such as a pydantic model, a dataclass or a TypedDict. The default is text.
        input_type: The type that its input must have, and its schema as a tool.
        output_key: The state key that gets its answer.
        global_instruction: On the root, it goes before the instruction of every agent.
        include_history: If false, it sees only the latest message from the user or another agent.
        as_context: Rewrites or, with None, drops each message of another agent.
        transfer_to_parent: Whether it may transfer back, if its parent is a model agent.
        transfer_to_peers: Whether it may transfer to that parent's other sub-agents.
        hand_over_to: An agent in its tree that always goes on after it has answered.
        max_turns: The most model calls each time it is entered.
        max_corrections: How many times in a row the model is told that its answer doesn't fit, and asked again.
        on_max_turns: `"answer"` makes the last of those calls ask for an answer without tools.
        parallel_tools: If false, the calls of one reply run one by one.
        tool_errors: Of a tool's exception the model learns the `"type"`, or with `"show"` the message too.
            `"raise"` fails the run.
        max_result_chars: The model sees no more of a tool's result. The store keeps all of it.
        settings: Generation options.
    """

    _speaks, _transfers = False, True

    def __init__(
        self,
        name: str,
        *,
        model: Model | str,
        instruction: Instruction = "",
        description: str = "",
        tools: GivenTools = (),
        sub_agents: Sequence[BaseAgent] = (),
        middleware: Sequence[Middleware] = (),
        output_type: TypeForm[T_co] = str,  # type: ignore[assignment]
        input_type: Any = None,
        output_key: str | None = None,
        global_instruction: Instruction = "",
        include_history: bool = True,
        as_context: AsContext | None = None,
        transfer_to_parent: bool = True,
        transfer_to_peers: bool = True,
        hand_over_to: str | None = None,
        max_turns: int = 20,
        max_corrections: int = 2,
        on_max_turns: Literal["raise", "answer"] = "raise",
        parallel_tools: bool = True,
        tool_errors: ToolErrors = "type",
        max_result_chars: int = MAX_RESULT_CHARS,
        settings: Settings | None = None,
    ) -> None:
        self._arguments = {key: value for key, value in locals().items() if key not in ("self", "__class__")}
        BaseAgent.__init__(self, name, description, sub_agents, middleware=middleware)
        if tool_errors not in ("type", "show", "raise") or on_max_turns not in ("raise", "answer"):
            raise UsageError("tool_errors is 'type', 'show' or 'raise', and on_max_turns is 'raise' or 'answer'.")
        if max_turns < 1 or max_result_chars < 1 or max_corrections < 0:
            raise UsageError(f"{name!r} needs max_turns and max_result_chars of 1 or more, and no limit below 0.")
        if not all(isinstance(text, str) or callable(text) for text in (instruction, global_instruction)):
            raise UsageError(f"An instruction of {name!r} must be text or a function of the context.")
        if not isinstance(settings, Settings | None):
            raise UsageError(f"The settings of {name!r} must be a bide.Settings.")
        if output_key is not None:
            check_key(output_key, user_id="")
        self.model, self.settings, self.tools = resolve_model(model), settings, tools_by_name(name, tools)
        self.toolsets = toolsets_in(tools)
        self.instruction, self.global_instruction = instruction, global_instruction
        self.input_type, self.output_key, self.hand_over_to = input_type, output_key, hand_over_to
        self.include_history, self.as_context = include_history, as_context
        self._to_parent, self._to_peers = transfer_to_parent, transfer_to_peers
        self.max_turns, self.on_max_turns, self.max_corrections = max_turns, on_max_turns, max_corrections
        self.output_type: Any = output_type
        self._output = None if self.output_type in (str, None) else OutputType(output_type)
        self._output_codec = self._output.codec if self._output else PLAIN
        self.parallel_tools, self.tool_errors, self.max_result_chars = parallel_tools, tool_errors, max_result_chars

    def copy(self, **changes: Any) -> Self:
        """The same agent, as if it had been made with these arguments."""
        other = copy.copy(self)
        vars(other).pop("_takes", None)
        Agent.__init__(other, **self._arguments | changes)
        return other

    async def run(self, ctx: Context[Any], input: Any) -> Any:
        scope, dialogue = ctx._scope, Dialogue(self, ctx)
        calls = Calls(ctx, dialogue.toolbox, self.tool_errors, self.parallel_tools)
        for number in range(1, self.max_turns + 1):
            dialogue.last_turn = number == self.max_turns and self.on_max_turns == "answer"
            scope.safe_point("after_tools")
            dialogue.toolbox.forget()
            turn = await model_step(scope, self.model, dialogue.stack).run(dialogue.ask, TURN)
            dialogue.take(turn)
            tool_calls = turn.reply.tool_calls
            if tool_calls and (not dialogue.last_turn or all(call.name == ANSWER_TOOL for call in tool_calls)):
                scope.safe_point("after_model")
                outcomes = await calls.run(tool_calls, turn.reply.finish_reason == "length", turn.hidden)
                if self._output and (unanswered := _without_hasty_answer(tool_calls, outcomes)):
                    outcomes, dialogue.note = unanswered, scope.execution.environment.prompts.answer_too_soon
                if any(outcome.actions for outcome in outcomes):
                    answer = _end_early(ctx, tool_calls, outcomes)
                    return self._answer_of(*answer) if answer else dialogue.text
                for call, outcome in zip(tool_calls, outcomes, strict=True):
                    dialogue.add(outcome.as_message(call, self.name))
            elif turn.is_final:
                return self._output.of_reply(turn.reply) if self._output else dialogue.text
        raise TooManyTurns(
            f"{self.name!r} made too many iterations: it had no answer after {self.max_turns} model calls. "
            "Raise max_turns and resume, or set on_max_turns='answer'."
        )

    def _answer_of(self, call: ToolCall, outcome: CallOutcome) -> Any:
        """The output, when it comes from a tool."""
        try:
            check_plain(result := decode(outcome.value), "")
        except (ValueError, UnstorableValue):  # Too deep or too long a number to be read back.
            result = as_text(outcome.value)
        if not (output := self._output):
            return result
        try:
            return output.of_json(call.arguments) if call.name == ANSWER_TOOL else output.of_result(result)
        except ValueError as error:
            raise InvalidOutput(
                f"{self.name!r} must answer with {output.name}, but the result of {call.name!r}, which ends its work, "
                f"doesn't fit: {describe(error)}. Make that tool return the type."
            ) from None

    @property
    def _gives(self) -> Any:
        ends_early = self.sub_agents or (self.tools and not self._output)
        return Any if ends_early else self.output_type or str

    def _toolsets(self) -> list[Toolset]:
        return self.toolsets

    def _load_input(self, input: Input) -> None:
        """The model reads the input in the history."""


def _without_hasty_answer(calls: list[ToolCall], outcomes: list[CallOutcome]) -> list[CallOutcome] | None:
    """An answer given beside a call that then failed, or was rejected or edited, may well be untrue."""
    pairs = list(zip(calls, outcomes, strict=True))
    if any(c.name == ANSWER_TOOL and o.actions for c, o in pairs) and any(o.is_error or o.note for o in outcomes):
        return [replace(outcome, actions=None) if call.name == ANSWER_TOOL else outcome for call, outcome in pairs]
    return None


def _end_early(
    ctx: Context[Any], calls: list[ToolCall], outcomes: list[CallOutcome]
) -> tuple[ToolCall, CallOutcome] | None:
    """Do what the turn's tools asked for. Of several answers the last counts, and of several transfers the first."""
    asked = [(call, outcome, outcome.actions) for call, outcome in zip(calls, outcomes, strict=True) if outcome.actions]
    exits = [(call, outcome) for call, outcome, actions in asked if actions.exit]
    answers = exits or [(call, outcome) for call, outcome, actions in asked if actions.return_directly]
    # The model has been told that its own transfer worked, so that one comes before those of other tools.
    transfers = [actions.transfer for *_, actions in sorted(asked, key=lambda each: each[0].name != TRANSFER_TOOL)]
    ctx._actions = Actions(
        exit=bool(exits),
        break_loop=any(actions.break_loop for *_, actions in asked),
        transfer=next(filter(None, transfers), None),
    )
    ctx._visit.answered = bool(answers)
    return answers[-1] if answers else None
