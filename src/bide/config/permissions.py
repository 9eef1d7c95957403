"""What a file may do only if it is allowed to: start a command, reach a server, or use an environment variable."""

import os
import re
import shlex
from collections.abc import Iterable

from bide import UsageError
from bide.config.places import Place

# So strict that no URL parser can find another host in it.
_ORIGIN = re.compile(r"https?://([\w.-]+|\[[0-9a-f:.]+\])(:[0-9]+)?(?=[/?#]|\Z)", re.ASCII | re.IGNORECASE)
_VARIABLE = re.compile(r"\$\{([A-Za-z_]\w*)\}", re.ASCII)


class Permissions:
    """What is missing is gathered, so that one error can list it all."""

    def __init__(self, allow: Iterable[str]) -> None:
        if isinstance(allow, str):
            raise UsageError("allow is a list of commands, URLs and env:NAME.")
        self._allowed = set(map(_permission, allow))
        self._missing: dict[tuple[str, str], Place] = {}

    def to_start(self, words: list[str], place: Place) -> None:
        self._need("start", shlex.join(words), place)

    def to_reach(self, url: str, place: Place) -> None:
        if not (origin := _ORIGIN.match(url)):
            raise place.error("A URL must begin with http:// or https:// and a plain host, with no user or password.")
        self._need("send data to", origin[0].lower(), place)

    def to_use(self, variable: str, place: Place) -> bool:
        return self._need("use", f"env:{variable}", place)

    def expanded(self, text: str, place: Place) -> str:
        """With each `${NAME}` filled in."""

        def value(match: re.Match[str]) -> str:
            if not self.to_use(match[1], place):
                return ""
            if match[1] not in os.environ:
                raise place.error(f"The environment variable {match[1]} is not set.")
            return os.environ[match[1]]

        return _VARIABLE.sub(value, text)

    def check(self) -> None:
        if self._missing:
            deeds = ", and ".join(f"{verb} `{what}`" for verb, what in self._missing)
            options = shlex.join(word for _, what in self._missing for word in ("--allow", what))
            raise next(iter(self._missing.values())).error(
                f"The agent would {deeds}. If you trust that, list each in load_agent's allow, or pass: {options}"
            )

    def _need(self, verb: str, what: str, place: Place) -> bool:
        if not (is_allowed := (verb, what) in self._allowed):
            self._missing.setdefault((verb, what), place)
        return is_allowed


def _permission(text: str) -> tuple[str, str]:
    if origin := _ORIGIN.match(text):
        return "send data to", origin[0].lower()
    if text.startswith("env:"):
        return "use", text
    try:
        return "start", shlex.join(shlex.split(text))
    except ValueError as error:
        raise UsageError(f"An allowed command can't be read: {error}.") from None
