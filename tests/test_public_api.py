"""What is built on the public API uses nothing else, so that anyone can copy it."""

import ast
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import pytest

import bide

SOURCE = Path(bide.__file__).parent
ON_TOP = ["middleware", "mcp", "prebuilt", "config", "cli", "tracing.py", "listeners.py"]
ALL_PUBLIC = ["bide.events", "bide.demo.tour"]


def is_public(module: str, name: str) -> bool:
    if module in ALL_PUBLIC:
        return not name.startswith("_")
    if name in getattr(import_module(module), "__all__", ()):
        return True
    return module == "bide" and (name == "events" or hasattr(import_module(f"bide.{name}"), "__all__"))


def private_uses(code: str, own: str) -> Iterator[str]:
    for node in ast.walk(ast.parse(code)):
        match node:
            case ast.ImportFrom(module=str(module)) if module.split(".")[0] == "bide":
                if module.split(".")[1:2] != [own]:
                    yield from (f"{module}.{each.name}" for each in node.names if not is_public(module, each.name))
            case ast.ImportFrom(level=level) if level:
                yield ast.unparse(node)
            case ast.Import():
                yield from (each.name for each in node.names if each.name.split(".")[0] == "bide")
            case ast.Attribute(attr=name) if name.startswith("_") and not name.endswith("__"):
                if ast.unparse(node.value) not in ("self", "cls", "os", "super()"):
                    yield ast.unparse(node)


@pytest.mark.parametrize("part", ON_TOP)
def test_it_uses_only_public_names(part):
    files = [SOURCE / part] if part.endswith(".py") else list((SOURCE / part).rglob("*.py"))
    assert files
    assert [(file.name, use) for file in files for use in private_uses(file.read_text("utf-8"), part)] == []


def test_a_private_use_is_noticed():
    code = "from bide.values import encode\nfrom bide import Agent\nctx._scope"
    assert list(private_uses(code, "mcp")) == ["bide.values.encode", "ctx._scope"]
