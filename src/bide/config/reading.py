"""YAML as lists, dicts and text. What a key takes decides whether `no` or `1.0` is anything but text."""

import json
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from bide import UsageError
from bide.config.places import Place

try:
    import yaml
except ImportError:
    raise UsageError("YAML files need the extra `yaml`: pip install 'bide[yaml]'.") from None

MAX_FILE_BYTES = 1_000_000
MAX_DEPTH = 32
# For all the files of one agent, with an alias or a file counted each time it is used.
MAX_FILES = 1_000
MAX_VALUES = 50_000
MAX_CHARACTERS = 10_000_000

_PARSER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_NULLS = ("", "~", "null", "Null", "NULL")
_NUMBER = re.compile(r"-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?([eE][-+]?[0-9]{1,2})?")
_CONTROL = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x84\x86-\x9f\ufffe\uffff]")
_SUSPECTS = {
    r"^ *\t": "Indent with spaces, not tabs.",
    r"^[ -]*(\w+:)?[\xa0\u3000]": "It has a no-break or full-width space. Use a plain one.",
    r"^```": "Remove the Markdown fence around it.",
    r"^[ -]*\w+：": "Its colon is full-width. Write `: `.",
    r"^[ -]*\w+: +([{\[*&@`%]|[^\"'].*: )": "If the value is text, put it in quotes, or on lines of its own after `|`.",
}


class Unquoted(str):
    """Text that may stand for a number or a boolean."""


def guessed(value: Any) -> Any:
    """The value, where nothing says what type it has. As in JSON, `007`, `no` and dates are text."""
    if isinstance(value, dict):
        return {key: guessed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [guessed(item) for item in value]
    if not isinstance(value, Unquoted):
        return value
    is_literal = value.lower() in ("true", "false") or _NUMBER.fullmatch(value)
    return json.loads(value.lower()) if is_literal else str(value)


class _Anchored(NamedTuple):
    value: Any
    values: int
    characters: int
    depth: int


class Reader:
    """Reads the files of one agent, within the limits that they share."""

    def __init__(self) -> None:
        self._files = self._values = self._characters = self._deepest = 0
        self._events: Iterator[Any] = iter(())
        self._anchors: dict[str, _Anchored] = {}

    def read(self, file: Path) -> tuple[Any, Place]:
        place = Place(file, {})
        text = _text_of(place)
        self._files += 1
        self._count(place, 1, len(text), 0)
        self._events, self._anchors = yaml.parse(text, _PARSER), {}
        found = None
        try:
            for event in self._events:
                if isinstance(event, yaml.DocumentStartEvent):
                    first = next(self._events)
                    if found is None:
                        found = self._value(first, place)
                    elif getattr(first, "value", None) != "":
                        raise place.error("A second document begins here. A file defines one agent.", _line(event))
        except yaml.MarkedYAMLError as error:
            raise _syntax_error(error, text, place) from None
        except (yaml.YAMLError, UnicodeError):
            raise place.error("This is not valid YAML.") from None
        if isinstance(found, str):
            advice = _advice(text.splitlines())
            raise place.error(f"Expected keys with values, such as `name: helper`, but found text.{advice}")
        if found is None:
            raise place.error("The file is empty. An agent needs at least a name.")
        return found, place

    def _value(self, event: Any, place: Place) -> Any:
        place.lines.setdefault(place.keys, _line(event))
        depth = len(place.keys)
        if isinstance(event, yaml.AliasEvent):
            if (anchored := self._anchors.get(str(event.anchor))) is None:
                raise place.error("This alias names no anchor that ends before it. If it is text, put it in quotes.")
            self._count(place, anchored.values, anchored.characters, depth + anchored.depth)
            return anchored.value
        if event.tag not in (None, "tag:yaml.org,2002:str"):
            raise place.error("Tags, which begin with `!`, are not read. If this is text, put it in quotes.")
        values, characters, deepest, self._deepest = self._values, self._characters, self._deepest, 0
        self._count(place, 1, len(getattr(event, "value", "")), depth)
        value: Any
        if isinstance(event, yaml.MappingStartEvent):
            value = self._mapping(place)
        elif isinstance(event, yaml.SequenceStartEvent):
            value = [self._value(item, place / index) for index, item in enumerate(self._until_the_end())]
        elif event.style or event.tag:
            value = event.value
        else:
            value = None if event.value in _NULLS else Unquoted(event.value)
        if event.anchor:
            sizes = self._values - values, self._characters - characters, self._deepest - depth
            self._anchors[event.anchor] = _Anchored(value, *sizes)
        self._deepest = max(deepest, self._deepest)
        return value

    def _mapping(self, place: Place) -> dict[str, Any]:
        mapping: dict[str, Any] = {}
        for event in self._until_the_end():
            if not isinstance(event, yaml.ScalarEvent):
                raise place.error("A key must be text. If a value begins with `{`, put it in quotes.", _line(event))
            inner = replace(place, keys=(*place.keys, event.value))
            if event.value in mapping:
                raise inner.error(f"This key is on line {place.lines[inner.keys]} too. Keep one.", _line(event))
            place.lines[inner.keys] = _line(event)
            self._count(inner, 0, len(event.value), 0)
            mapping[event.value] = self._value(next(self._events), inner)
        merged = mapping.pop("<<", [])
        for other in merged if isinstance(merged, list) else [merged]:
            if not isinstance(other, dict):
                raise (place / "<<").error("Only keys with values can be merged.")
            mapping.update({key: value for key, value in other.items() if key not in mapping})
        return mapping

    def _until_the_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield event

    def _count(self, place: Place, values: int, characters: int, depth: int) -> None:
        self._values, self._characters = self._values + values, self._characters + characters
        self._deepest = max(self._deepest, depth)
        if depth > MAX_DEPTH:
            raise place.error(f"This is nested more than {MAX_DEPTH} deep.")
        if self._files > MAX_FILES or self._values > MAX_VALUES or self._characters > MAX_CHARACTERS:
            raise place.error(
                f"The agent is too large: over {MAX_FILES:,} files, {MAX_VALUES:,} values or {MAX_CHARACTERS:,} "
                "characters, with each alias and file counted wherever it is used."
            )


def _text_of(place: Place) -> str:
    try:
        with place.file.open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    except OSError as error:
        raise place.error(f"The file can't be read: {error.strerror}.") from None
    if len(data) > MAX_FILE_BYTES:
        raise place.error(f"The file is over {MAX_FILE_BYTES:,} bytes.")
    try:
        text = data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise place.error("This is not UTF-8. Save the file as UTF-8.", data.count(b"\n", 0, error.start) + 1) from None
    if control := _CONTROL.search(text):
        line = text.count("\n", 0, control.start()) + 1
        raise place.error(f"YAML doesn't allow the control character U+{ord(control[0]):04X}. Remove it.", line)
    return text


def _line(event: Any) -> int:
    return int(event.start_mark.line) + 1


def _syntax_error(error: yaml.MarkedYAMLError, text: str, place: Place) -> UsageError:
    """PyYAML's own message would quote the line, which may hold a secret."""
    lines = text.splitlines()
    numbers = [min(mark.line + 1, len(lines)) for mark in (error.problem_mark, error.context_mark) if mark] or [1]
    # Where a key wasn't seen as one, the parser stumbles only on the next line.
    line = next((number for number in [*numbers, max(numbers[0] - 1, 1)] if _advice([lines[number - 1]])), numbers[0])
    context = f", {error.context} from line {numbers[-1]}" if error.context and numbers[-1] != line else ""
    return place.error(f"This is not valid YAML: {error.problem}{context}.{_advice([lines[line - 1]])}", line)


def _advice(lines: list[str]) -> str:
    return next((f" {fix}" for line in lines for sign, fix in _SUSPECTS.items() if re.match(sign, line[:500])), "")
