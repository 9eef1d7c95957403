"""Prompt templates: from variables to messages."""

import functools
import os
import re
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NoReturn

from msgspec.structs import replace

from bide.blocks import BaseMedia, Block, Media, Text
from bide.errors import UsageError
from bide.messages import Message
from bide.values import encode

if TYPE_CHECKING:
    from jinja2 import Environment

_KEY = r"(?:user:|app:|temp:)?[^\W\d]\w*"
_PLACEHOLDER, INSTRUCTION_PLACEHOLDER = (
    re.compile(rf"\$\{{+|\{{(?P<escaped>\{{(?:{key})\??\}})\}}|\{{(?P<key>{key})(?P<optional>\?)?\}}")
    for key in (_KEY, rf"{_KEY}|artifact\.(?:user:)?\w[\w.-]*")
)
_MARK_DIGITS = 39
_ADVICE = "Messages go in a History, and media in a variable of their own."
_splicer: "ContextVar[_Splicer]" = ContextVar("splicer")


class MissingVariable(UsageError):
    """A template uses a variable that it was not given."""


@dataclass(frozen=True)
class History:
    """The place in a template for the list of messages in the variable `name`."""

    name: str
    optional: bool = False

    def _messages(self, given: object) -> Sequence[Message]:
        if given is None and self.optional:
            return ()
        if not isinstance(given, list | tuple) or not all(isinstance(item, Message) for item in given):
            raise UsageError(f"The history {self.name!r} must be a list of messages, such as [Message.user('Hi')].")
        return given


class PromptTemplate:
    """Messages whose text has placeholders. A plain string is a user message.

    Attributes:
        variables: The names that `format` requires.
        optional_variables: The other names that it uses.
    """

    def __init__(self, *parts: Message | str | History, syntax: Literal["brace", "jinja"] = "brace") -> None:
        if syntax not in _SYNTAXES:
            raise UsageError(f"A template's syntax is 'brace' or 'jinja', not {syntax!r}.")
        if not parts or not all(isinstance(part, Message | str | History) for part in parts):
            raise UsageError("PromptTemplate takes one or more of Message, str and History, each as its own argument.")
        self._parts = [Message.user(part) if isinstance(part, str) else part for part in parts]
        self._texts: dict[str, _Braces | _Jinja] = {}
        uses: list[tuple[str, bool]] = []
        for number, part in enumerate(self._parts, 1):
            if isinstance(part, History):
                uses.append((part.name, part.optional))
                continue
            where = f"Part {number} of the template"
            for block in part.content:
                if isinstance(block, Text):
                    text = self._texts[block.text] = _SYNTAXES[syntax](block.text, where)
                    uses += text.uses
                elif isinstance(block, BaseMedia) and _SYNTAXES[syntax](block.url, where).uses:
                    raise UsageError(f"{where} has a placeholder in a URL. Put it in the text, and pass the media.")
        self.variables = frozenset(name for name, optional in uses if not optional)
        self.optional_variables = frozenset(name for name, _ in uses) - self.variables

    def format(self, variables: Mapping[str, Any] | None = None, /, **more: Any) -> list[Message]:
        """Keywords override the mapping. Variables that the template doesn't use are ignored."""
        if not isinstance(variables, Mapping | None):
            raise UsageError(f"format takes a mapping of variables, or keywords, not a {type(variables).__name__}.")
        given: Mapping[str, Any] = ChainMap(more, {} if variables is None else variables)  # type: ignore[arg-type]
        if missing := sorted(name for name in self.variables if name not in given):
            raise MissingVariable(f"The template needs {', '.join(map(repr, missing))}, which format was not given.")
        splicer = _Splicer()
        values = {name: splicer.mark(given[name]) for name in self.variables | self.optional_variables if name in given}
        messages: list[Message] = []
        for part in self._parts:
            if isinstance(part, History):
                messages += part._messages(values.get(part.name))
                continue
            content = tuple(filled for block in part.content for filled in self._fill(block, values, splicer))
            # An unchanged message keeps its encoding from one request to the next.
            messages.append(part if content == part.content else replace(part, content=content))
        return messages

    def _fill(self, block: Block, values: dict[str, Any], splicer: "_Splicer") -> list[Block]:
        if not isinstance(block, Text):
            return [block]
        text = self._texts[block.text].render(values, splicer)
        return [block] if text == block.text else splicer.split(text)


def fill_braces(text: str, value_of: Callable[[str, bool], object], placeholder: re.Pattern[str] = _PLACEHOLDER) -> str:
    """`value_of` gets each placeholder's key, and whether it is optional. What is filled in is not expanded again."""

    def fill(match: re.Match[str]) -> str:
        if not (key := match["key"]):
            return match["escaped"] or match[0]
        value = value_of(key, bool(match["optional"]))
        try:
            return _as_text(value)
        except ValueError as error:
            raise UsageError(f"{{{key}}} can't be filled in: {error}") from None

    return placeholder.sub(fill, text)


def _as_text(value: object) -> str:
    if isinstance(value, _Mixed):
        return "".join(map(_as_text, value))
    if value is None or isinstance(value, str):
        return value or ""
    from pydantic_core import to_jsonable_python

    plain = to_jsonable_python(value, fallback=_refuse)
    return plain if isinstance(plain, str) else encode(plain).decode()


def _refuse(value: object) -> NoReturn:
    raise ValueError(f"{type(value).__name__} has no form as text or JSON. {_ADVICE}")


class _Mark(str):
    """Stands for a media block while text is put together. Jinja can still read the block's attributes."""

    _medium: Media

    def __getattr__(self, name: str) -> Any:
        return getattr(self._medium, name)


class _Mixed(list[Any]):
    """A list with media in it, which is written item after item."""

    def __str__(self) -> str:
        return "".join(map(str, self))


class _Splicer:
    """Gets media through a text engine. Its marks are drawn anew for each `format`, so no value can forge one."""

    def __init__(self) -> None:
        self._prefix = _random_digits()
        self._media: dict[str, Media] = {}
        self._seen: dict[int, tuple[Any, Any]] = {}  # It holds each value, so that no other gets its id.

    def mark(self, value: Any) -> Any:
        """The same for the same value, so that marks compare as media do and a list is searched once."""
        if not isinstance(value, list | tuple | BaseMedia):
            return value
        if id(value) not in self._seen:
            self._seen[id(value)] = value, self._new_mark(value)
        return self._seen[id(value)][1]

    def _new_mark(self, value: Any) -> Any:
        if not isinstance(value, Media):
            return _Mixed(map(self.mark, value)) if any(isinstance(item, BaseMedia) for item in value) else value
        mark = _Mark(self._prefix + (key := _random_digits()))
        mark._medium = self._media[key] = value
        return mark

    def split(self, text: str) -> list[Block]:
        first, *marked = text.split(self._prefix)
        blocks: list[Block] = [Text(first)]
        for piece in marked:
            if piece[:_MARK_DIGITS] not in self._media:
                raise UsageError("The template cut a media block short. Filters such as truncate are for text.")
            blocks += self._media[piece[:_MARK_DIGITS]], Text(piece[_MARK_DIGITS:])
        return [block for block in blocks if block != Text("")] or blocks


def _random_digits() -> str:
    """Digits pass unchanged through filters such as `upper` and `escape`."""
    return str(int.from_bytes(os.urandom(16))).zfill(_MARK_DIGITS)


class _Braces:
    def __init__(self, text: str, where: str) -> None:
        self._text = text
        self.uses = [(match["key"], bool(match["optional"])) for match in _PLACEHOLDER.finditer(text) if match["key"]]

    def render(self, values: dict[str, Any], splicer: _Splicer) -> str:
        return fill_braces(self._text, lambda key, optional: values.get(key))


class _Jinja:
    def __init__(self, text: str, where: str) -> None:
        try:
            from jinja2 import TemplateSyntaxError, meta, nodes
        except ImportError:
            raise UsageError("Jinja templates need the extra `jinja`: pip install 'bide[jinja]'.") from None
        environment = _sandbox()
        try:
            tree = environment.parse(text)
            if load := next(tree.find_all((nodes.Include, nodes.Extends, nodes.Import, nodes.FromImport)), None):
                raise TemplateSyntaxError("other templates can't be loaded", load.lineno)
            names = meta.find_undeclared_variables(tree)
            self._template, self._where = environment.from_string(text), where
        except TemplateSyntaxError as error:
            raise UsageError(f"{where} has a mistake in line {error.lineno}: {error.message}") from None
        checks = tree.find_all((nodes.Filter, nodes.Test))
        spared = [check.node for check in checks if check.name in ("default", "d", "defined", "undefined")]
        spared += [name for name in tree.find_all(nodes.Name) if name.ctx == "store"]
        optional = {node.name for node in spared if isinstance(node, nodes.Name)}
        # A variable may have the name of one of Jinja's functions, such as `namespace`.
        shadowing = {name.name for name in tree.find_all(nodes.Name)} & environment.globals.keys()
        self.uses = [(name, name in optional | shadowing) for name in names | shadowing]

    def render(self, values: dict[str, Any], splicer: _Splicer) -> str:
        from jinja2 import UndefinedError

        token = _splicer.set(splicer)
        try:
            return self._template.render(values)
        except Exception as error:
            kind = MissingVariable if isinstance(error, UndefinedError) else UsageError
            raise kind(f"{self._where} can't be filled in: {error}") from error
        finally:
            _splicer.reset(token)


@functools.cache
def _sandbox() -> "Environment":
    from jinja2 import StrictUndefined, sandbox

    class Sandbox(sandbox.ImmutableSandboxedEnvironment):
        def getattr(self, obj: Any, attribute: str) -> Any:
            return _marked(super().getattr(obj, attribute))

        def getitem(self, obj: Any, argument: Any) -> Any:
            return _marked(super().getitem(obj, argument))

        def is_safe_callable(self, obj: Any) -> bool:
            # Through any value, a class method such as File.from_path or pydantic's parse_file would read any file.
            return not isinstance(getattr(obj, "__self__", None), type) and super().is_safe_callable(obj)

    return Sandbox(undefined=StrictUndefined, keep_trailing_newline=True, finalize=_printed)


def _marked(value: Any) -> Any:
    splicer = _splicer.get(None)  # There is none while Jinja folds constants.
    return splicer.mark(value) if splicer else value


def _printed(value: Any) -> Any:
    _check_printable(value := _marked(value))
    return value


def _check_printable(value: Any, in_repr: bool = False) -> None:
    """Refuse what would reach the prompt as an address or a repr, in place of what was meant."""
    # With a dict, `order.items` is a method. Undefined is callable too: it raises, or is empty after `a if b`.
    if callable(value) and str(value):
        raise UsageError(f"it prints {value!s:.100}. Pass that variable, call it, or write x['key'] for x.key.")
    if isinstance(value, Iterator):
        raise UsageError("it prints an iterator. Add |join or |list.")
    if isinstance(value, Message | Block) or (in_repr and isinstance(value, _Mark)):
        raise UsageError(f"it prints a message or a block as text. {_ADVICE}")
    if isinstance(value, dict | list | tuple):
        for item in value.values() if isinstance(value, dict) else value:
            _check_printable(item, in_repr or not isinstance(value, _Mixed))


_SYNTAXES: dict[str, type[_Braces | _Jinja]] = {"brace": _Braces, "jinja": _Jinja}
