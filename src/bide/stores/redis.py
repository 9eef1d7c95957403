"""Redis through redis-py. Every call is one run of a Lua script."""

import contextlib
import functools
import hashlib
import logging
from collections.abc import Sequence
from importlib import resources
from typing import Any

from redis import exceptions
from redis.asyncio.connection import Connection, parse_url

from bide.errors import StoreError
from bide.stores.address import Address, malformed
from bide.stores.link import Rows, Server

FORMAT = 1
_SCRIPT = resources.files(__package__).joinpath("redis.lua").read_bytes()
_DIGEST = hashlib.sha1(_SCRIPT, usedforsecurity=False).hexdigest()
_DURABLE = {"appendonly": "yes", "appendfsync": "always", "no-appendfsync-on-rewrite": "no"}
logger = logging.getLogger("bide")


class Redis(Server):
    def __init__(self, address: Address, prefix: str, durable: bool) -> None:
        self.name, self.passwords = address.name, address.passwords
        self._prefix, self._durable = prefix, durable
        self._has_warned = False
        with contextlib.suppress(TypeError, ValueError, exceptions.RedisError):
            options: dict[str, Any] = {"socket_keepalive": True, "socket_timeout": None, **parse_url(address.url)}
            kind = options.pop("connection_class", Connection)
            self._new_connection = functools.partial(kind, **options | {"protocol": 2, "decode_responses": False})
            self._new_connection()  # This finds unknown options.
            return
        raise malformed("redis")

    async def connect(self) -> Any:
        return self._new_connection()

    async def prepare(self, connection: Any) -> None:
        await connection.connect()
        await self._check_settings(connection)
        key = f"{self._prefix}:format"
        if (found := await _ask(connection, "GET", key)) is None:
            await _ask(connection, "SET", key, FORMAT, "NX")
            found = await _ask(connection, "GET", key)
        self.check_format(int(found), FORMAT)

    async def _check_settings(self, connection: Any) -> None:
        settings = await _settings(connection)
        if settings.get("maxmemory-policy", "").startswith("allkeys") and settings.get("maxmemory") != "0":
            raise StoreError(
                f"The store {self.name} evicts keys, so it would lose runs. Set maxmemory-policy noeviction."
            )
        if not self._durable:
            return
        if wrong := [f"{name} {value}" for name, value in _DURABLE.items() if settings.get(name, value) != value]:
            raise StoreError(
                f"The store {self.name} would forget commits in a crash, and effects could then happen twice. "
                f"Set {' and '.join(wrong)}, or accept that with ?durable=false in its URL."
            )
        if (unknown := [name for name in _DURABLE if name not in settings]) and not self._has_warned:
            self._has_warned = True
            wanted = ", ".join(f"{name} {_DURABLE[name]}" for name in unknown)
            logger.warning("The store %s hides its settings. Make sure that it has %s.", self.name, wanted)

    async def call(self, connection: Any, procedure: str, arguments: Sequence[Any]) -> Rows:
        values: list[Any] = []
        command = 0, self._prefix, procedure, _flatten(arguments, values), *values
        rows: Rows
        try:
            rows = await _ask(connection, "EVALSHA", _DIGEST, *command)
        except exceptions.NoScriptError:
            rows = await _ask(connection, "EVAL", _SCRIPT, *command)
        return rows or []

    async def disconnect(self, connection: Any) -> None:
        await connection.disconnect(nowait=True)

    def may_pass(self, error: Exception) -> bool:
        if isinstance(error, exceptions.AuthenticationError):
            return False
        passing = exceptions.ConnectionError, exceptions.TimeoutError, exceptions.ReadOnlyError, OSError
        return isinstance(error, passing) or str(error).startswith("BUSY ")


async def _ask(connection: Any, *command: Any) -> Any:
    await connection.send_command(*command)
    return await connection.read_response()


async def _settings(connection: Any) -> dict[str, str]:
    """As many as the server tells. Hosted ones often refuse CONFIG, and INFO has some of them too."""
    found: dict[str, str] = {}
    try:
        for pattern in "*append*", "maxmemory*":
            words = [word.decode() for word in await _ask(connection, "CONFIG", "GET", pattern)]
            found.update(zip(words[::2], words[1::2], strict=True))
    except exceptions.ResponseError:
        try:
            lines = (await _ask(connection, "INFO")).decode().replace("_", "-").splitlines()
        except exceptions.ResponseError:
            return found
        found.update(line.partition(":")[::2] for line in lines)
        if "aof-enabled" in found:
            found["appendonly"] = "yes" if found["aof-enabled"] == "1" else "no"
    return found


def _flatten(arguments: Sequence[Any], values: list[Any]) -> str:
    """A script takes only strings. This adds them to `values`, and returns the shape that puts them together again."""
    shape = ""
    for argument in arguments:
        if isinstance(argument, list):
            shape += f"[{_flatten(argument, values)}]"
        elif argument is None or argument is False:
            shape += "-"
        else:
            shape += "v"
            values.append(1 if argument is True else argument)
    return shape
