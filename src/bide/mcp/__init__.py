"""The Model Context Protocol in both directions: a server's tools for an agent, and an agent as a server's tool."""

from importlib.util import find_spec

if not find_spec("mcp"):
    raise ImportError("MCP needs the extra `mcp`: pip install 'bide[mcp]'.")

from bide.mcp.connection import McpUnavailable
from bide.mcp.serving import McpServer, reserve_stdio
from bide.mcp.toolset import McpToolset

__all__ = ["McpServer", "McpToolset", "McpUnavailable", "reserve_stdio"]
