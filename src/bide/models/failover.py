"""Going on with another model when one fails."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any, get_args

from msgspec.structs import replace

from bide.errors import UsageError
from bide.functions import resolved
from bide.messages import Message
from bide.models.attempts import Again, Attempt, FailedAttempt, attempts
from bide.models.base import (
    BaseModel,
    Destination,
    Model,
    OutputMode,
    Request,
    Responding,
    Response,
    RunMemory,
    destination_of,
    name_of,
    output_mode_of,
    respond,
)
from bide.models.resolve import resolve_model

Choice = Model | str | Again | None


class Failover(BaseModel):
    """Tries its models in order, each with its own retries. A run's later calls begin with the last that worked.

    Args:
        models: Models, or strings that name them.
        when: Whether a failure is one to go on after. By default every `ModelError` is.
        choose: Gives the next model, an `Again` with a model and other input, or None to give up.
        max_switches: The most changes of model in one call. The default tries each model once or, with `choose`,
            changes as many times as there are models.
    """

    def __init__(
        self,
        *models: Model | str,
        when: Callable[[FailedAttempt], bool | Awaitable[bool]] | None = None,
        choose: Callable[[FailedAttempt], Choice | Awaitable[Choice]] | None = None,
        max_switches: int | None = None,
    ) -> None:
        if len(models) < (1 if choose else 2):
            raise UsageError("Failover takes two or more models, each as its own argument, or one and `choose`.")
        if max_switches is not None and (type(max_switches) is not int or max_switches < 0):
            raise UsageError("Failover needs a max_switches of 0 or more.")
        if not all(function is None or callable(function) for function in (when, choose)):
            raise UsageError("when and choose must be functions of a failed attempt.")
        self.models = [resolve_model(model) for model in models]
        self._when, self._choose = when, choose
        self._max_switches = len(models) - (not choose) if max_switches is None else max_switches
        self._by_label: dict[str, Model] = {}
        for number, model in enumerate(self.models, 1):
            for name in model._by_label if isinstance(model, Failover) else [name_of(model)]:
                self._by_label[f"{name} ({number})" if name in self._by_label else name] = model
        self.name = " or ".join(self._by_label)

    def __repr__(self) -> str:
        return f"Failover({', '.join(map(repr, self.models))})"

    def output_mode(self, schema: Mapping[str, Any], with_tools: bool) -> OutputMode:
        """One that all its models have. Nothing is known of those that `choose` may bring."""
        modes = [output_mode_of(model, schema, with_tools) for model in self.models]
        return "tool" if self._choose else min(modes, key=get_args(OutputMode).index)

    def _respond(self, request: Request) -> Responding:
        memory = request.memory or RunMemory()
        if self not in memory.worked:
            stored = (self._by_label.get(reply.model or "") for reply in memory.earlier())
            memory.worked[self] = next(filter(None, stored), self.models[0])
        first = memory.worked[self]
        others = iter([model for model in self.models if model is not first] or [first])

        async def judge(attempt: Attempt) -> Again | None:
            assert isinstance(attempt, FailedAttempt)
            if attempt.number > self._max_switches or (self._when and not await resolved(self._when(attempt))):
                return None
            choice = await resolved(self._choose(attempt)) if self._choose else Again()
            again = choice if isinstance(choice, Again | None) else Again(model=choice) if choice else None
            model = again and (again.model or next(others, None))
            return replace(again, model=resolve_model(model)) if again and model else None

        async def make(model: Model, request: Request) -> Responding:
            async with aclosing(respond(model, request)) as responding:
                async for item in responding:
                    if isinstance(item, Response):
                        memory.worked[self] = model
                        item = replace(item, reply=replace(item.reply, model=self._label(model, item.reply)))
                    yield item

        return attempts(first, request, make, judge)

    def _destination(self, label: str | None) -> Destination:
        model = dict(zip(self._by_label, self._leaves(), strict=False)).get(label or "")
        return destination_of(model, None) if model else Destination(label or self.name)

    def _leaves(self) -> list[Model]:
        return [leaf for model in self.models for leaf in (model._leaves() if isinstance(model, Failover) else [model])]

    def _label(self, model: Model, reply: Message) -> str:
        """The name of the model that wrote the reply, however deeply nested, numbered if another has it too."""
        name = reply.model if isinstance(model, Failover) and reply.model else name_of(model)
        own = (label for label, known in self._by_label.items() if known is model)
        return next((label for label in own if label == name or label.startswith(f"{name} (")), name)
