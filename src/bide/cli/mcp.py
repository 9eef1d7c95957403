"""The command that serves an agent over the Model Context Protocol."""

import os

import click

from bide import Runner
from bide.cli import configs, targets
from bide.cli.driver import until_signal
from bide.cli.invocation import Invocation, command, tenant_option


@command
@configs.takes_options
@click.argument("target")
@click.option(
    "--port", type=click.IntRange(0, 65535), metavar="PORT", help="Serve HTTP on loopback. It needs BIDE_MCP_TOKEN."
)
@tenant_option
def mcp(call: Invocation, target: str, port: int | None) -> int:
    """Serve an agent as an MCP tool.

    TARGET is as for `bide run`. Each call is a durable run. One that pauses tells the caller its id, and only a person
    can answer it, with `bide resume`. Without --port, the protocol goes over standard input and output.

    \b
    Examples:
      bide mcp /app/buyer.py --store sqlite:////app/runs.db
      BIDE_MCP_TOKEN=$(cat token) bide mcp buyer.py --port 8765
    """
    try:
        from bide.mcp import McpServer, reserve_stdio
    except ImportError as error:
        raise click.UsageError(str(error)) from None
    token = os.environ.pop("BIDE_MCP_TOKEN", "")  # So that no tool's child inherits it.
    if port is None:
        reserve_stdio()  # The target may print as it is imported.
    elif not token:
        raise click.UsageError("Set BIDE_MCP_TOKEN to a secret, which clients send as their bearer token.")
    store = call.store  # Before the target can change the directory or the environment.
    agent, found_at = targets.load(target)
    server = McpServer(Runner(agent, store=store, target=found_at))

    def announce(url: str) -> None:
        call.screen.note(f"Serving {agent.name} at {url}")

    return call.wait(until_signal(server.serve_stdio() if port is None else server.serve_http(port, token, announce)))


COMMANDS = [mcp]
