"""What all commands share: their options, their event loop and their exit statuses."""

import asyncio
import contextlib
import re
import shlex
import sys
from collections.abc import Callable, Coroutine
from functools import cached_property, partial
from typing import Any, TypeVar
from urllib.parse import quote

import click
import msgspec

from bide.cli.screen import Screen, without_passwords
from bide.models import close_connections
from bide.runner import Archive
from bide.stores import RunInfo, SQLiteStore, Store, open_store

T = TypeVar("T")
FAILED, MISUSED, PAUSED, CANCELLED = 1, 2, 3, 130


class Invocation:
    """Commands are plain functions that wait for coroutines, so that targets and questions need no event loop."""

    def __init__(self, screen: Screen) -> None:
        self.screen = screen
        self.store_url: str | None = None
        self.tenant: str | None = None
        self.json = False
        self.target: str | None = None  # Set if `resume` has to be told it.
        self._loop = asyncio.Runner()

    @cached_property
    def store(self) -> Store:
        store = open_store(self.store_url)
        return store if self.tenant is None else Archive(store).scoped(self.tenant).store

    @property
    def archive(self) -> Archive:
        return Archive(self.store)

    @property
    def streams(self) -> bool:
        return not self.json and self.screen.out.isatty()

    @property
    def can_ask(self) -> bool:
        return self.streams and sys.stdin is not None and sys.stdin.isatty()

    def wait(self, work: Coroutine[Any, Any, T]) -> T:
        return self._loop.run(work)

    def info(self, run_id: str) -> RunInfo:
        return self.wait(self.archive.info(run_id))

    def command(self, name: str, argument: str, *options: str) -> str:
        """A command that can be pasted into a shell."""
        if self.store_url:
            url = without_passwords(re.sub(r"\s", lambda space: quote(space[0]), self.store_url))
            options += ("--store", f"sqlite:///{self.store.path}" if isinstance(self.store, SQLiteStore) else url)
        if self.tenant:
            options += ("--tenant", self.tenant)
        if name == "resume" and (self.target or not self.store.is_local):
            options += ("--target", self.target or "TARGET")
        words = [*options, "--", argument] if argument.startswith("-") else [argument, *options]
        return shlex.join(["bide", name, *words])

    def close(self) -> None:
        """Closing a `Runner` would also wait for sync tools that timed out, which may never return."""
        with self._loop, contextlib.suppress(KeyboardInterrupt):
            self.screen.stop_spinner()
            self.wait(close_connections())
            if "store" in vars(self):
                self.wait(self.store.close())


def _keep(context: click.Context, option: click.Parameter, value: Any) -> None:
    # An empty tenant is kept, to be refused: from an unset variable, it would make `prune` cover all tenants.
    if value is not None and value is not False:
        setattr(context.obj.screen if option.name == "tracebacks" else context.obj, str(option.name), value)


tenant_option = click.option(
    "--tenant", metavar="NAME", expose_value=False, callback=_keep, help="See only this tenant's runs and sessions."
)


def common_options() -> list[click.Parameter]:
    """They are accepted before and after the command's name."""
    option = partial(click.Option, expose_value=False, callback=_keep)
    return [
        option(
            ["--store", "store_url"],
            metavar="URL",
            help="sqlite:///PATH, or a PostgreSQL or Redis URL. Default: BIDE_STORE, else .bide/bide.db.",
        ),
        option(["--json"], is_flag=True, help="Print one JSON value, and ask nothing."),
        option(["--traceback", "tracebacks"], is_flag=True, help="Show the traceback of an error in your code."),
    ]


def command(function: Callable[..., int | None]) -> click.Command:
    """A command that gets the `Invocation` first, and returns its exit status."""
    made = click.command(click.pass_obj(function))
    made.params += common_options()
    return made


def json_or_text(text: str) -> Any:
    """Only strict JSON counts, so 007, NaN and 1e999 stay text."""
    try:
        return msgspec.json.decode(text)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return text


def assignments(
    context: click.Context, option: click.Parameter, pairs: tuple[str, ...], parse: Callable[[str], Any] = json_or_text
) -> dict[str, Any]:
    values = {}
    for pair in pairs:
        key, equals, text = pair.partition("=")
        if not (key and equals):
            raise click.BadParameter(f"write KEY=VALUE, not {pair!r}.")
        values[key] = parse(text)
    return values
