"""The settings that one run overrides. They are stored with it, so that a resume goes on with the same."""

from collections.abc import Mapping

import msgspec
from msgspec import Raw

from bide.agents.base import BaseAgent
from bide.agents.visit import EVERY_AGENT
from bide.engine.records import NULL
from bide.errors import UsageError
from bide.models import Settings

RunSettings = Settings | Mapping[str, Settings]


def dump_settings(settings: RunSettings | None, root: BaseAgent) -> Raw:
    if settings is None:
        return NULL
    named = settings if isinstance(settings, Mapping) else {EVERY_AGENT: settings}
    known = [EVERY_AGENT, *(name for agent in root._everyone() for name in (agent.name, *agent._node_paths()))]
    for name, each in named.items():
        if not isinstance(each, Settings):
            raise UsageError("A run's settings are a bide.Settings, or a dict of those by agent or node.")
        if not any(f"/{path}".endswith(f"/{name}") for path in known):
            raise UsageError(f"The settings are for {name!r}, which is none of {', '.join(known):.500}.")
        if each.may_hold_keys:
            raise UsageError(
                "A run's settings are stored, so they can't have extra_body, extra_headers or a server tool's "
                "declaration, which may hold a key. Give those to the agent or the model."
            )
    return Raw(msgspec.json.encode(dict(named)))


def load_settings(stored: Raw) -> dict[str, Settings]:
    if stored == NULL:
        return {}
    return {name: Settings(**fields) for name, fields in msgspec.json.decode(stored).items()}
