"""Help for testing agents without a real model, and for testing a store."""

import sys
from typing import TYPE_CHECKING

from bide.messages import ToolCall
from bide.testing.scripted import Request, ScriptedModel

__all__ = ["Request", "ScriptedModel", "StoreConformance", "ToolCall"]

if pytest := sys.modules.get("pytest"):  # So that a failed assertion shows its values.
    pytest.register_assert_rewrite("bide.testing.conformance")

if TYPE_CHECKING:
    from bide.testing.conformance import StoreConformance
else:

    def __getattr__(name):
        if name != "StoreConformance":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from bide.testing.conformance import StoreConformance

        return StoreConformance
