"""Executing a tool's function: sync or async, streaming or not, within its timeout."""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

from msgspec import Raw

from bide.agents.live import announcer
from bide.context import Context
from bide.engine.deadline import Deadline
from bide.errors import OutcomeUnknown, ToolError, UnstorableValue
from bide.events import LiveEvent, ToolDelta
from bide.functions import in_thread, resolved
from bide.messages import Media, ToolCall
from bide.schemas import result_json
from bide.tools import Tool
from bide.values import as_text, decode


class Invocation:
    def __init__(
        self,
        tool: Tool,
        call: ToolCall,
        values: dict[str, Any],
        ctx: Context[Any],
        announce: Callable[[LiveEvent], None] | None,
    ) -> None:
        self._tool, self._invoker, self._call, self._values = tool, tool.prepare(), call, values
        self._ctx, self._scope, self._announce = ctx, ctx._scope, announce
        self._deadline = None if tool.timeout is None else Deadline(self._scope, tool.timeout)
        self.media: list[Media] = []  # What its result holds beside text.

    async def effect(self, hides_errors: bool) -> bytes:
        """The result, or `OutcomeUnknown` if the tool was stopped where its effect may have happened."""
        tool, deadline = self._tool, self._deadline
        try:
            return await (deadline.run(self.result(), tool.idempotent, self._timed_out) if deadline else self.result())
        except UnstorableValue as error:
            # bide itself stopped it, perhaps just after it had paid. A model that hears "failed" would try again.
            if tool.idempotent or not hides_errors:
                raise
            raise OutcomeUnknown(f"{tool.name} stopped midway, so it may have taken effect. {error}") from error

    def _timed_out(self) -> ToolError:
        return ToolError(self._scope.execution.environment.prompts.timed_out.format(seconds=self._tool.timeout))

    async def result(self) -> bytes:
        """Call the function, and return its result as JSON."""
        if self._invoker.is_async:
            result = self._invoker.call(self._tool, self._values, self._ctx)
        else:
            on_cancel = self._deadline.abandon if self._deadline else self._scope.hold_cancellation
            result = await in_thread(self._call_sync, on_cancel)
        if not inspect.isasyncgen(result):
            result = await resolved(result)
            return result_json(list(result) if isinstance(result, Iterator) else result, self.media)
        chunks, announce = [], self._announce or announcer(self._scope)
        try:
            async for chunk in result:
                chunks.append(Raw(result_json(chunk, self.media)))
                announce(self._delta(chunks[-1]))
        finally:
            await result.aclose()
        return result_json(_joined(chunks), self.media)

    def _call_sync(self) -> Any:
        result = self._invoker.call(self._tool, self._values, self._ctx)
        if not inspect.isgenerator(result):
            return result
        chunks, announce = [], self._announce or announcer(self._scope)
        for chunk in result:
            chunks.append(Raw(result_json(chunk, self.media)))
            self._scope.execution.loop.call_soon_threadsafe(announce, self._delta(chunks[-1]))
        return _joined(chunks)

    def _delta(self, chunk: Raw) -> ToolDelta:
        return ToolDelta(as_text(chunk), self._call.id, self._call.name)


def _joined(chunks: list[Raw]) -> Any:
    values = [decode(chunk) for chunk in chunks]
    return "".join(values) if all(type(value) is str for value in values) else values
