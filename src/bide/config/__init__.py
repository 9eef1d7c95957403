"""Agents from YAML files, in the config format of Google's ADK."""

from bide.config.formats import json_schema
from bide.config.loading import load_agent
from bide.config.places import ConfigError

__all__ = ["ConfigError", "json_schema", "load_agent"]
