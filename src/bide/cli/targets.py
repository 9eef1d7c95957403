"""Finding the agent or graph that `file.py`, `file.py:name` or `module:name` stands for."""

import importlib
import importlib.machinery
import importlib.util
import os
import sys
from pathlib import Path
from types import ModuleType
from typing import Any

import click

from bide import BaseAgent, BideError, Runner
from bide.cli import configs
from bide.cli.invocation import json_or_text
from bide.cli.screen import describe

_USUAL_NAMES = ("agent", "root_agent", "flow", "graph")


def load(target: str) -> tuple[BaseAgent, str]:
    """The agent, and a target that finds it again from any directory."""
    return _load(target, _USUAL_NAMES, ())


def load_runner_or_agent(target: str) -> tuple[Runner[Any] | BaseAgent, str]:
    return _load(target, ("runner", *_USUAL_NAMES), (Runner,))


def _load(target: str, usual_names: tuple[str, ...], other_kinds: tuple[type, ...]) -> tuple[Any, str]:
    if configs.is_config(target):
        return configs.load(target, _import_file)
    place, _, name = target.rpartition(":")
    if target.endswith(".py") or not place:
        place, name = target, ""
    path = Path(os.path.abspath(os.path.expanduser(place)))
    if place.endswith(".py") and not path.is_file():
        raise click.UsageError(f"There is no file {place}.")
    if not place.endswith(".py") and not (name and all(part.isidentifier() for part in path.name.split("."))):
        raise click.UsageError(f"{target!r} is no target. Write file.py, file.py:name, module:name or file.yaml.")
    try:
        module, found_at = _import_file(path) if place.endswith(".py") else _import_module(path)
    except (Exception, SystemExit) as error:
        raise BideError(f"Can't import {place}: {describe(error)}") from error
    for candidate in [name] if name else usual_names:
        found: Any = getattr(module, candidate, None)
        if isinstance(found, other_kinds):
            return found, f"{found_at}:{candidate}"
        if _can_run(found):
            return found if isinstance(found, BaseAgent) else found.compile(), f"{found_at}:{candidate}"
    choices = " or ".join(f"{place}:{key}" for key, value in vars(module).items() if _can_run(value))
    advice = f"Try {choices}." if choices else f"Define one at its top level: {name or 'agent'} = Agent(...)."
    raise click.UsageError(f"{place} has no agent or graph named {name or ' or '.join(_USUAL_NAMES)}. {advice}")


def _can_run(value: object) -> bool:
    """A target that has a graph has imported its module, and the others needn't wait for that."""
    builders = sys.modules.get("bide.compose.builder")
    return isinstance(value, (BaseAgent, builders.Builder) if builders else BaseAgent)


def as_input(root: BaseAgent, prompt: object) -> object:
    """A root that declares its input reads JSON text by itself. A graph that doesn't gets an object or list parsed."""
    if isinstance(prompt, str) and (graph := getattr(root, "_subgraph", None)) and graph.takes is Any:
        value = json_or_text(prompt)
        return value if isinstance(value, dict | list) else prompt
    return prompt


def _import_module(path: Path) -> tuple[ModuleType, str]:
    """A module that is found in a directory, not installed, is remembered as `/directory/module`."""
    is_local = importlib.machinery.PathFinder.find_spec(path.name.partition(".")[0], [str(path.parent)])
    if is_local:
        sys.path.insert(0, str(path.parent))
    return importlib.import_module(path.name), str(path) if is_local else path.name


def _import_file(path: Path) -> tuple[ModuleType, str]:
    """As with `python file.py`, it can import its siblings. Inside a package, relative imports work too."""
    real = path.resolve()
    root, names = real.parent, [real.stem]
    while (root / "__init__.py").is_file() and root.name.isidentifier():
        root, names = root.parent, [root.name, *names]
    sys.path.insert(0, str(real.parent))
    if len(names) > 1 and names[0] not in sys.modules and real.stem.isidentifier():
        sys.path.insert(0, str(root))
        return importlib.import_module(".".join(names).removesuffix(".__init__")), str(path)
    name = real.stem if real.stem.isidentifier() and real.stem not in sys.modules else "bide_target"
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    sys.modules[name] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module, str(path)
