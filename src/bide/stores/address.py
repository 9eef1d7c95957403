"""A server's URL, taken apart so that bide's own options don't reach the driver and no password reaches a message."""

import math
import re
from collections.abc import Collection
from typing import TypeVar
from urllib.parse import unquote

from bide.errors import UsageError

N = TypeVar("N", int, float)
_URL = re.compile(
    r"(?P<scheme>\w+)://(?:[^:@/?#]*(?::(?P<password>[^@/?#]*))?@)?(?P<place>[^@?#]*)(?:\?(?P<query>[^@#]*))?"
)


class Address:
    def __init__(self, url: str, schemes: Collection[str], own_options: Collection[str]) -> None:
        parts = _URL.fullmatch(url)
        if not parts or parts["scheme"] not in schemes:
            raise malformed(next(iter(schemes)))
        pairs = [pair.partition("=")[::2] for pair in (parts["query"] or "").split("&") if pair]
        self._options = {name: unquote(value) for name, value in pairs if name in own_options}
        query = "&".join(f"{name}={value}" for name, value in pairs if name not in own_options)
        self.url = url.partition("?")[0] + (query and f"?{query}")
        self.name = f"{parts['scheme']}://{parts['place']}"
        written = [parts["password"], *(value for name, value in pairs if "password" in name)]
        self.passwords = [form for password in written if password for form in (password, unquote(password))]

    def text(self, option: str, given: str | None, default: str, pattern: str) -> str:
        value = self._options.get(option, default) if given is None else given
        if not re.fullmatch(pattern, value):
            raise UsageError(f"A store's {option} must match {pattern}, and {value!r} doesn't.")
        return value

    def number(self, option: str, given: N | None, default: N) -> N:
        value = self._options.get(option, default) if given is None else given
        try:
            if 0 < (number := type(default)(value)) < math.inf:
                return number
        except (TypeError, ValueError, OverflowError):
            pass
        raise UsageError(f"A store's {option} must be a number above 0, not {value!r}.")


def malformed(scheme: str) -> UsageError:
    # A driver's own complaint would quote the URL.
    return UsageError(
        f"The store's URL is malformed. Write {scheme}://user:password@host:port/database?option=value, "
        "and percent-encode any of @/?#% in a name or a password."
    )
