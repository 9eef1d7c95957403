"""The names that an application lets a file use."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Any

from pydantic import ConfigDict, TypeAdapter, ValidationError

from bide import BaseAgent, Middleware, Tool, Toolset, UsageError
from bide.config.places import Place, did_you_mean
from bide.config.reading import guessed
from bide.helpers import annotation_of

Registered = Mapping[str, Any] | ModuleType | Sequence[Any]


class Registry:
    def __init__(self, registered: Registered) -> None:
        self._found: dict[str, dict[int, Any]] = {}
        for each in registered if isinstance(registered, list | tuple) else [registered]:
            for name, value in _names_in(each):
                self._found.setdefault(name, {})[id(value)] = value

    def __contains__(self, name: str) -> bool:
        return bool(self._matches(name))

    def get(self, name: str, place: Place, what: str, fits: Callable[[Any], bool], others: Iterable[str] = ()) -> Any:
        """`what` is the kind of thing that `fits`, such as "a model". `others` are names that would do too."""
        if not (matches := self._matches(name)):
            close = did_you_mean(name.rpartition(".")[2], [*self._found, *others])
            raise place.error(
                f"{name!r:.200} is not registered as {what}.{close} A file imports nothing: "
                "register it with load_agent, or pass --tools FILE.py."
            )
        if len(matches) > 1:
            raise place.error(f"Several things are registered as {name!r}. Write module.name, or rename one.")
        if not fits(matches[0]):
            raise place.error(f"{name!r} is registered, but is not {what}.")
        return matches[0]

    def _matches(self, name: str) -> list[Any]:
        """ADK writes `package.module.name`, or `.module.name`."""
        found = self._found.get(name) or self._found.get(".".join(name.split(".")[-2:]), {})
        return list(found.values())


def _names_in(given: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(given, Mapping):
        yield from given.items()
    elif isinstance(given, ModuleType):
        file = Path(getattr(given, "__file__", None) or given.__name__)
        prefix = file.parent.name if file.stem == "__init__" else file.stem
        own = [name for name, value in vars(given).items() if not name.startswith("_") and _is_offered(value, given)]
        for name in getattr(given, "__all__", own):
            yield from dict.fromkeys([name, f"{prefix}.{name}"], getattr(given, name)).items()
    else:
        if isinstance(given, Tool):
            given.prepare()
        name = given.name if isinstance(given, Tool | BaseAgent) else getattr(given, "__name__", "<lambda>")
        if name == "<lambda>":
            raise UsageError(f"This {type(given).__name__} has no name. Register it in a dict: {{'name': ...}}.")
        yield name, given


def _is_offered(value: Any, module: ModuleType) -> bool:
    """A function that the module merely imports, such as `subprocess.run`, is not."""
    is_part = isinstance(value, Tool | Toolset | BaseAgent | Middleware) or is_model(value)
    return is_part or (callable(value) and getattr(value, "__module__", None) == module.__name__)


def is_model(value: Any) -> bool:
    return not isinstance(value, type | ModuleType) and callable(getattr(value, "generate", None))


def is_function(value: Any) -> bool:
    """A tool can be called too, but that would pass by its approval."""
    return callable(value) and not isinstance(value, Tool | type)


def makes(value: Any, *kinds: type) -> bool:
    """Whether it is such a class, or a function annotated to return one. Nothing else is called while loading."""
    made = annotation_of(value, "return") if is_function(value) else value
    return isinstance(made, type) and issubclass(made, kinds)


def make(maker: Callable[..., Any], args: Mapping[str, Any], place: Place, /, **given: Any) -> Any:
    """Call it with `args` from the file, each read as its parameter's type."""
    signature = inspect.signature(maker)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    starred = next((name for name, each in signature.parameters.items() if each.kind is each.VAR_POSITIONAL), "")
    for key, value in args.items():
        if key in given or not (takes_any or key in signature.parameters):
            raise (place / key).error(f"There is no such key here.{did_you_mean(key, signature.parameters)}")
        with (place / key).blamed():
            typed = partial(_typed, annotation=annotation_of(maker, key), place=place / key)
            given[key] = (
                tuple(map(typed, value if isinstance(value, list) else [value])) if key == starred else typed(value)
            )
    several = given.pop(starred, ())
    try:
        bound = signature.bind(**given)
    except TypeError as error:
        raise place.error(f"The arguments don't fit: {error}.") from None
    with place.blamed():
        if not several:
            return maker(**given)
        bound.apply_defaults()
        bound.arguments[starred] = several
        return maker(*bound.args, **bound.kwargs)


def _typed(value: Any, annotation: Any, place: Place) -> Any:
    # In a list, any type can be given a config.
    adapter = TypeAdapter(list[annotation], config=ConfigDict(arbitrary_types_allowed=True))
    try:
        return adapter.validate_python([guessed(value)])[0]
    except ValidationError:
        try:
            return adapter.validate_python([value])[0]
        except ValidationError as error:
            raise place.error(f"{error.errors()[0]['msg']}.") from None
