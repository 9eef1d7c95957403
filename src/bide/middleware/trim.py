"""Sending only the newest messages."""

from itertools import filterfalse
from typing import Any

from bide import Context, Middleware, ModelRequest
from bide.middleware.tokens import check_counts, is_pinned, without_usage


class Trim(Middleware):
    """Sends the instruction, any system messages, and at most `max_messages` others. The stored history stays whole.

    A call is never parted from its results, so the latest round is sent even if it alone is longer. A history must
    begin with the user, so the last user message before the cut is one of those kept.
    """

    changes_output = False

    def __init__(self, max_messages: int) -> None:
        check_counts(1, max_messages=max_messages)
        self.max_messages = max_messages

    def before_model(self, ctx: Context[Any], request: ModelRequest) -> ModelRequest | None:
        pinned = list(filter(is_pinned, request.messages))
        messages = list(filterfalse(is_pinned, request.messages)) if pinned else request.messages
        if (start := len(messages) - self.max_messages) <= 0:
            return None
        if messages[start].role != "user":
            cuts = (index for index in range(start + 1, len(messages)) if messages[index].role != "tool")
            latest_round = (index for index in range(start, -1, -1) if messages[index].role != "tool")
            start = next(cuts, 0) or next(latest_round, 0)
        opening = next((index for index in range(start, -1, -1) if messages[index].role == "user"), start)
        kept = [messages[opening], *messages[start:]] if opening < start else messages[start:]
        return request.replace(messages=pinned + without_usage(kept))
