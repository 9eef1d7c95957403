"""An agent's requests to its model, and what it makes of each reply."""

import asyncio
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from bide.agents import asking, conversation, history, instructions, replies
from bide.agents.live import announcer
from bide.agents.payloads import Turn
from bide.agents.prompts import Prompts
from bide.agents.toolbox import Toolbox
from bide.agents.transfer import TransferTool
from bide.agents.visit import Environment
from bide.context import Context
from bide.engine.scope import Scope
from bide.errors import InvalidOutput, UsageError
from bide.messages import Message
from bide.models.base import OutputMode, Request, RunMemory, output_mode_of
from bide.models.settings import NO_SETTINGS
from bide.tools import Tool, exit_loop

if TYPE_CHECKING:
    from bide.agents.agent import Agent

_NO_TOOL_NAMED = (None, "auto", "none", "required")


class Dialogue:
    """What one agent and its model have said so far, in one entry into that agent."""

    last_turn = False
    note = ""  # What the model is told with the next request.
    text = ""  # Of the latest reply, and of those that it continues.
    _corrections = 0  # In a row.
    _paused = False

    def __init__(self, agent: "Agent[Any]", ctx: Context[Any]) -> None:
        self._agent, self._visit, self._output = agent, ctx._visit, agent._output
        self._environment: Environment = ctx._scope.execution.environment
        prompts = self._environment.prompts
        self._prompts: Prompts = prompts
        self.stack, middleware = self._visit.stack("model"), self._visit.middleware
        self._settings = self._environment.settings_for(ctx._scope.step, agent.settings or NO_SETTINGS)
        lent = [*agent.toolsets, *(tool for each in middleware for tool in each.tools)]
        self.toolbox = toolbox = Toolbox(agent.name, agent.tools, lent)
        self._instructions = [self._environment.global_instruction, agent.instruction]
        self._instructions += [each.instruction for each in middleware]
        self._additions: list[str] = []
        if targets := self._visit.seat.targets():
            transfer = TransferTool(targets, prompts)
            toolbox.fixed, self._additions = toolbox.fixed | {transfer.name: transfer}, [transfer.instruction]
        self._specs = list(toolbox.fixed.values())
        if self._output:
            self._ask_for_output()
        choice = self._settings.tool_choice
        if choice not in _NO_TOOL_NAMED and choice not in toolbox.fixed and not toolbox.toolsets:
            raise UsageError(f"tool_choice is 'auto', 'none', 'required' or a tool of {agent.name!r}, not {choice!r}.")
        self._system: list[Message] | None = None
        self._messages: list[Message] = []
        self._call_ids: set[str] = set()
        task = asyncio.current_task()
        assert task
        self._task, self._cancellations = task, task.cancelling()
        for message in self._earlier(ctx._scope):
            self.add(message)

    def _earlier(self, scope: Scope) -> list[Message]:
        agent, prompts = self._agent, self._prompts
        earlier = history.visible_to(scope.step, self._environment.history, prompts, not agent.include_history)
        for old, new in self._visit.rewrites:
            earlier = conversation.rewritten(earlier, old.as_messages(), new.as_messages())
        earlier += self._visit.earlier_entries
        earlier = conversation.with_plain_answers(conversation.paired(earlier, prompts), agent.name)
        if self._environment.hide_transfers:
            earlier = conversation.without_calls(earlier, conversation.TRANSFER_TOOL)
        if not agent.include_history:  # Its one message must not be a mere note of how the turn came to it.
            earlier = conversation.without_calls(earlier, conversation.TRANSFER_TOOL, exit_loop.name)
            earlier = conversation.since_latest_input(earlier, agent.name)
        return earlier

    def _ask_for_output(self) -> None:
        output = self._output
        assert output
        self.toolbox.fixed = self.toolbox.fixed | {output.tool.name: output.tool}
        self._mode = self._output_mode(
            with_tools=bool(self._specs or self.toolbox.toolsets or self._settings.server_tools)
        )
        self._how_to_answer = self._in_json = self._prompts.answer_in_json.format(schema=output.schema_text)
        if self._settings.tool_choice == "required":
            self._mode = "tool"
        if self._mode != "tool":
            self._settings = replace(self._settings, response_schema=output.schema)
        elif self._settings.tool_choice != "none":
            self._specs.append(output.tool)
            self._how_to_answer = self._prompts.answer_by_tool
        if self._mode != "native":
            self._additions.append(self._how_to_answer)

    def _output_mode(self, with_tools: bool) -> OutputMode:
        return output_mode_of(self._agent.model, self._output.schema, with_tools) if self._output else "tool"

    def add(self, message: Message) -> None:
        agent, prompts = self._agent, self._prompts
        shown: Message | None = conversation.capped(message, agent.max_result_chars, prompts)
        if shown and message.author not in (None, agent.name):
            shown = agent.as_context(shown) if agent.as_context else shown
            # A foreign call or result must never pass for a real one.
            if shown and (not agent.as_context or shown.tool_calls or shown.tool_results):
                shown = conversation.as_context(shown, prompts)
        if shown and shown.content:
            self._messages.append(shown)
            if shown.role == "assistant":
                self._call_ids.update([call.id for call in shown.tool_calls])

    def take(self, turn: Turn) -> None:
        """Go on from a model call, whether it was just made or is being replayed."""
        reply = turn.reply
        for message in (*turn.before, reply):
            self.add(message)
        self.text = self.text + reply.text if self._paused else reply.text
        self._paused = reply.finish_reason == "pause"
        self._corrections = self._corrections + 1 if turn.correction else 0
        self.note = "" if reply.tool_calls else turn.correction  # A call is corrected by its result.
        if self._settings.tool_choice not in _NO_TOOL_NAMED and reply.tool_calls:
            self._settings = replace(self._settings, tool_choice=None)  # Or it could never do anything else.

    async def ask(self, scope: Scope) -> Turn:
        await scope.execution.commit()
        if self._task.cancelling() > self._cancellations:  # A call held this back to keep its result.
            raise asyncio.CancelledError
        system = self._system if self._system is not None else await self._system_message(scope)
        before = [replace(Message.user(self.note), author=self._agent.name)] if self.note else []
        specs = self._specs
        if self.toolbox.toolsets:
            ctx: Context[Any] = Context(scope, self._visit, read_only=True)
            specs = [*specs, *(await self.toolbox.refresh(ctx, scope.step if scope.replaying else None)).values()]
        request = self._request(system + self._messages + before, specs)

        def judge(turn: Turn) -> Turn:
            reply = replies.signed(turn.reply, self._agent.name, self._call_ids)
            kept = [replace(each, author=reply.author) for each in turn.before]
            added = (*before, *conversation.paired(kept, self._prompts)) if kept else tuple(before)
            return Turn(reply, added, self._correction(reply), turn.hidden)

        return await asking.ask(scope, self._visit, self._agent.model, request, announcer(scope), judge)

    def _request(self, messages: list[Message], tools: list[Tool]) -> Request:
        settings, prompts, output = self._settings, self._prompts, self._output
        if self.last_turn and tools:
            messages.append(Message.user(prompts.last_answer))
            settings = replace(settings, tool_choice="none")
        elif not messages or messages[-1].role == "system" or (messages[-1].role == "assistant" and not self._paused):
            messages.append(Message.user(prompts.go_on))
        if output and self._mode == "tool" and (self.last_turn or 0 < self._corrections >= self._agent.max_corrections):
            # This is its last chance, so it does without its tools if the server can then enforce the schema.
            if is_enforced := self._output_mode(with_tools=False) != "tool":
                tools, settings = (
                    [],
                    replace(settings, response_schema=output.schema, server_tools=None, tool_choice=None),
                )
            if is_enforced or self.last_turn:
                messages.append(Message.user(self._in_json))
        memory = RunMemory(self._replies_of_its_model, self._environment.models.worked)
        return Request(messages, tools, settings, self._environment.stream, memory)

    def _replies_of_its_model(self) -> Iterator[Message]:
        """Another `Failover` may prefer the same models in another order, so its replies say nothing."""
        root, model = self._visit, self._agent.model
        while root._caller:
            root = root._caller
        sharing = {agent.name for agent in root.seat.agent._everyone() if getattr(agent, "model", None) is model}
        sharing.add(self._agent.name)
        return (reply for reply in self._environment.models.earlier() if reply.author in sharing)

    async def _system_message(self, scope: Scope) -> list[Message]:
        ctx: Context[Any] = Context(scope, self._visit, read_only=True)
        parts = [await instructions.render(part, ctx) for part in self._instructions if part]
        ctx._check_unchanged()
        text = "\n\n".join(filter(None, [*parts, *self._additions]))
        system = [Message.system(text)] if text else []
        if all(map(instructions.is_fixed, self._instructions)):
            self._system = system
        return system

    def _correction(self, reply: Message) -> str:
        """What the model must be told of this reply. Past the limit the call fails, so a resume makes it again."""
        agent, prompts, output = self._agent, self._prompts, self._output
        may_correct = self._corrections < agent.max_corrections and not self.last_turn
        replies.check_whole(agent.name, reply, may_correct)
        if reply.finish_reason == "malformed_call":
            return prompts.malformed_call
        if reply.finish_reason == "length":
            return prompts.reply_cut_off
        if not (output and (problem := output.problem(reply))):
            return ""
        if not may_correct:
            tries = f"{self._corrections + 1} answers in a row" if self._corrections else "its answer"
            message = f"{agent.name!r} must answer with {output.name}, and {tries} didn't fit: {problem}."
            raise replies.refusing(reply, InvalidOutput(f"{message} Resume to ask again."))
        return f"{prompts.unfit_answer.format(problem=problem)} {self._how_to_answer}"
