"""YAML files as targets. Their options are part of the target, so that a run remembers them: `a.yaml?tools=b.py`."""

import functools
import importlib
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any
from urllib.parse import parse_qsl, urlencode

import click

from bide import BaseAgent, BideError
from bide.cli.invocation import Invocation, command
from bide.cli.screen import describe

Options = list[tuple[str, str]]
ImportFile = Callable[[Path], tuple[ModuleType, str]]

tools_option = click.option(
    "--tools", metavar="FILE.py", multiple=True, help="What a YAML target may name is defined here. Repeatable."
)
allow_option = click.option(
    "--allow",
    metavar="WHAT",
    multiple=True,
    help="An MCP command, a URL or env:NAME that a YAML target may use. Repeatable.",
)


def takes_options(function: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a command that has a `target` the options for a YAML file."""

    @functools.wraps(function)
    def with_them(call: Invocation, target: str, tools: Sequence[str], allow: Sequence[str], **rest: Any) -> Any:
        return function(call, target=with_options(target, tools, allow), **rest)

    return tools_option(allow_option(with_them))


def with_options(target: str, tools: Sequence[str], allow: Sequence[str]) -> str:
    if not (tools or allow):
        return target
    if not is_config(target):
        raise click.UsageError("--tools and --allow go with a YAML target.")
    file, options = _split(target)
    return _joined(file, [*options, *(("tools", _absolute(path)) for path in tools), *(("allow", it) for it in allow)])


def is_config(target: str) -> bool:
    return _split(target)[0].lower().endswith((".yaml", ".yml"))


def load(target: str, import_file: ImportFile) -> tuple[BaseAgent, str]:
    from bide.config import load_agent

    file, options = _split(target)
    file, found_at = os.path.expanduser(file), _joined(_absolute(file), options)
    if not os.path.isfile(file):
        raise click.UsageError(f"There is no file {file}.")
    modules = [_module(Path(path), import_file) for key, path in options if key == "tools"]
    allow = [what for key, what in options if key == "allow"]
    return load_agent(file, modules, model=os.environ.get("BIDE_MODEL") or None, allow=allow), found_at


def _module(path: Path, import_file: ImportFile) -> ModuleType:
    """An earlier file may have imported this one, or its package."""
    if not (path.suffix == ".py" and path.is_file()):
        raise click.UsageError(f"--tools takes a Python file, and there is none at {path}.")
    real = path.resolve()
    loaded = {getattr(module, "__dict__", {}).get("__file__"): module for module in list(sys.modules.values())}
    try:
        if module := loaded.get(str(real)):
            return module
        if package := loaded.get(str(real.with_name("__init__.py"))):
            return importlib.import_module(f"{package.__name__}.{real.stem}")
        return import_file(path)[0]
    except (Exception, SystemExit) as error:
        raise BideError(f"Can't import {path}: {describe(error)}") from error


def _split(target: str) -> tuple[str, Options]:
    """A file's own name never counts as options."""
    file, _, query = target.rpartition("?")
    return (file, parse_qsl(query, errors="surrogateescape")) if file and not os.path.lexists(target) else (target, [])


def _joined(file: str, options: Options) -> str:
    query = urlencode(list(dict.fromkeys(options)), safe="/:@", errors="surrogateescape")
    return f"{file}?{query}" if query or "?" in file else file


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


@command
def schema(call: Invocation) -> None:
    """Print the JSON Schema of YAML agents, for an editor.

    \b
    Example:
      bide schema > agent.schema.json
    """
    call.screen.say((Path(__file__).parent.parent / "config" / "agent.schema.json").read_text("utf-8").rstrip())
