"""An agent's requests to its model, and the check of each reply."""

from typing import TYPE_CHECKING, Any

from msgspec.structs import asdict, replace

from bide.agents import conversation, history, instructions
from bide.agents.live import announcer
from bide.agents.transfer import TransferTool
from bide.agents.visit import Environment
from bide.context import Context
from bide.engine.scope import Scope
from bide.errors import IncompleteReply, ModelError
from bide.messages import Message, ToolCall
from bide.models import Settings
from bide.tools import exit_loop

if TYPE_CHECKING:
    from bide.agents.agent import Agent

_INCOMPLETE = {
    "length": "was cut off at its token limit. Raise max_tokens in its settings, then resume",
    "content_filter": "was stopped by the provider's content filter",
    "refusal": "was a refusal",
}


class Dialogue:
    """What one agent and its model have said so far, in one entry into that agent."""

    last_turn = False

    def __init__(self, agent: "Agent", ctx: Context[Any]) -> None:
        self._agent, self._visit = agent, ctx._visit
        self._environment: Environment = ctx._scope.execution.environment
        prompts = self._environment.prompts
        self.tools = agent.tools
        self._instructions = [self._environment.global_instruction, agent.instruction]
        self._addition = ""
        if targets := self._visit.seat.targets():
            transfer = TransferTool(targets, prompts)
            self.tools, self._addition = agent.tools | {transfer.name: transfer}, transfer.instruction
        self._specs = list(self.tools.values())
        self._system: list[Message] | None = None
        self._messages: list[Message] = []
        self._call_ids: set[str] = set()
        earlier = history.visible_to(ctx._scope.step, self._environment.history, prompts, not agent.include_history)
        earlier = conversation.paired(earlier, prompts)
        if self._environment.hide_transfers:
            earlier = conversation.without_calls(earlier, conversation.TRANSFER_TOOL)
        if not agent.include_history:  # Its one message must not be a mere note of how the turn came to it.
            earlier = conversation.without_calls(earlier, conversation.TRANSFER_TOOL, exit_loop.name)
            earlier = conversation.since_latest_input(earlier, agent.name)
        for message in earlier:
            self.add(message)

    def add(self, message: Message) -> None:
        agent, prompts = self._agent, self._environment.prompts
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

    async def ask(self, scope: Scope) -> Message:
        await scope.execution.commit()
        agent, prompts, settings = self._agent, self._environment.prompts, self._agent.settings
        system = self._system if self._system is not None else await self._system_message(scope)
        messages = system + self._messages
        if self.last_turn and self._specs:
            messages.append(Message.user(prompts.last_answer))
            settings = replace(settings or Settings(), tool_choice="none")
        elif not self._messages or messages[-1].role == "assistant":
            messages.append(Message.user(prompts.go_on))
        model: Any = agent.model
        if self._environment.stream and hasattr(model, "stream"):
            announce = announcer(scope)
            async with model.stream(messages, tools=self._specs, settings=settings) as stream:
                async for delta in stream:
                    announce(delta)
                reply = await stream.reply()
        else:
            reply = await model.generate(messages, tools=self._specs, settings=settings)
        return self._accept(reply)

    async def _system_message(self, scope: Scope) -> list[Message]:
        ctx: Context[Any] = Context(scope, self._visit, read_only=True)
        parts = [await instructions.render(part, ctx) for part in self._instructions if part]
        ctx._check_unchanged()
        text = "\n\n".join(filter(None, [*parts, self._addition]))
        system = [Message.system(text)] if text else []
        if all(map(instructions.is_fixed, self._instructions)):
            self._system = system
        return system

    def _accept(self, reply: Message) -> Message:
        """Refuse a reply that is no answer, and give each call an id of its own."""
        name = self._agent.name
        if not isinstance(reply, Message) or reply.role != "assistant":
            raise ModelError(f"The model of {name!r} must return an assistant Message, not {reply!r:.100}.")
        why = _INCOMPLETE.get(reply.finish_reason or "")
        if why and not (reply.finish_reason == "length" and reply.tool_calls):
            error = IncompleteReply(f"The reply to {name!r} {why}. It began: {reply.text[:200]!r}")
            error.tokens = asdict(reply.usage)
            raise error
        content = list(reply.content)
        for index, block in enumerate(content):
            if type(block) is ToolCall:
                if not block.id or block.id in self._call_ids:
                    content[index] = block = replace(block, id=conversation.new_call_id())
                self._call_ids.add(block.id)
        return replace(reply, content=tuple(content), author=name)
