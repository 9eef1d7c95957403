"""The commands that read and tidy a store. None of them imports an agent."""

import re
from datetime import UTC, datetime, timedelta
from typing import Any, get_args

import click

from bide.cli import pauses, tree
from bide.cli.invocation import Invocation, command, tenant_option
from bide.cli.screen import STATUS_STYLES, as_text, brief, counted, readable
from bide.events import Status, StoredEvent
from bide.stores import PostgresStore, RedisStore, SQLiteStore

_run = click.argument("run_id", metavar="RUN")
_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}


@command
@click.option("--status", type=click.Choice(get_args(Status)), metavar="STATUS", help=", ".join(get_args(Status)) + ".")
@click.option("--session", "session_id", metavar="ID", help="Only this session's.")
@click.option("--user", "user_id", metavar="ID", help="Only this user's.")
@click.option("--limit", type=click.IntRange(1, 10**9), metavar="N", default=50, help="At most this many. Default: 50.")
@tenant_option
def runs(call: Invocation, limit: int, **filters: Any) -> None:
    """List runs, newest first.

    \b
    Example:
      bide runs --status paused
    """
    from rich.cells import cell_len, set_cell_size

    found = call.wait(call.archive.list_runs(limit=limit + 1, **filters))
    rows = [[run.run_id, run.status, run.root, tree.local_time(run.created), run.session_id] for run in found[:limit]]
    if call.json:
        call.screen.json(found[:limit])
    elif rows:
        rows.insert(0, ["RUN", "STATUS", "AGENT", "STARTED", "SESSION"])
        widths = [max(map(cell_len, column)) + 2 for column in zip(*rows, strict=True)]
        for row in rows:
            name, status, root, started = map(set_cell_size, row[:4], widths)
            call.screen.say(name, (status, STATUS_STYLES.get(row[1], "")), root, started, (row[4], "dim"))
    else:
        others = [] if call.tenant else call.wait(call.archive.tenants())
        hint = f" For a tenant's, give --tenant: {brief(', '.join(others), 200)}" if others else ""
        call.screen.note(f"No runs found in {getattr(call.store, 'path', 'this store')}.{hint}")
    if len(found) > limit:
        call.screen.note(("There are older runs. Raise --limit to see them.", "dim"))


@command
@_run
@click.option("--all", "whole", is_flag=True, help="Every item of a map, and all of a long output.")
@tenant_option
def show(call: Invocation, run_id: str, whole: bool) -> None:
    """Draw a run as a tree, with times and tokens.

    It has each node, branch, model call, tool call, step, state change, question and answer. Long values and maps are
    shortened; --json prints the whole result.

    \b
    Example:
      bide show po-1
    """

    async def read_events() -> list[StoredEvent]:
        return [event async for event in call.archive.events(run_id)]

    result = call.wait(call.archive.get(run_id))
    if call.json:
        return call.screen.json(result)
    tree.draw(call.screen, call.info(run_id), result, call.wait(read_events()), whole)
    if result.error:
        call.screen.say("\n", (result.error, "red"))
    if result.output is not None:
        output = readable(result.output)
        call.screen.say("\n", as_text(output) if whole or isinstance(output, str) else brief(output, 2000))
    pauses.present_with_commands(call, result)


@command
@_run
@click.option("--now", is_flag=True, help="Don't wait for a safe point.")
@tenant_option
def cancel(call: Invocation, run_id: str, now: bool) -> None:
    """Stop a run, in whichever process it is. It can be resumed.

    It stops at its next safe point, or after 30 seconds at once.

    \b
    Example:
      bide cancel po-1
    """
    outcome = call.wait(call.archive.cancel(run_id, "now" if now else "safe_point"))
    stopped = f"was stopped. Go on with: {call.command('resume', run_id)}"
    _report(call, run_id, f"is already {call.info(run_id).status}." if outcome == "finished" else stopped)


@command
@_run
@tenant_option
def abandon(call: Invocation, run_id: str) -> None:
    """Close an unfinished run for good, and free its session.

    \b
    Example:
      bide abandon po-1
    """
    call.wait(call.archive.abandon(run_id))
    _report(call, run_id, "is abandoned.")


def _report(call: Invocation, run_id: str, what_happened: str) -> None:
    if call.json:
        call.screen.json(call.wait(call.archive.get(run_id)))
    else:
        call.screen.say(f"Run {run_id} {what_happened}")


@command
@click.option(
    "--older-than", metavar="AGE", default="30d", help="Such as 90m, 12h, 30d or 2w; 0 for all. Default: 30d."
)
@click.option("--sessions", is_flag=True, help="Also delete sessions that have no run left and no message that recent.")
@tenant_option
def prune(call: Invocation, older_than: str, sessions: bool) -> None:
    """Delete old completed and abandoned runs.

    Runs that can be resumed stay. So do the messages and state of named sessions, unless --sessions is given.
    Without --tenant, it covers all tenants.

    \b
    Example:
      bide prune --older-than 7d --sessions
    """
    match = re.fullmatch(r"0|([0-9]{1,7})([smhdw])", older_than)
    if not match:
        raise click.UsageError(f"--older-than takes a number and a unit, such as 12h or 30d, or 0, not {older_than!r}.")
    seconds = int(match[1]) * _SECONDS[match[2]] if match[1] else 0
    age = timedelta(seconds=min(seconds, datetime.now(UTC).timestamp()))
    deleted = {"runs": call.wait(call.archive.prune(age))}
    deleted["sessions"] = call.wait(call.archive.prune_sessions(age)) if sessions else 0
    if call.json:
        return call.screen.json(deleted)
    also = f" and {counted(deleted['sessions'], 'idle session')}" if sessions else ""
    older = f" older than {older_than}" if age else ""
    call.screen.say(f"Deleted {counted(deleted['runs'], 'finished run')}{also}{older}.")


@command
@click.argument("file")
def backup(call: Invocation, file: str) -> None:
    """Copy a SQLite store to a new FILE, safely while it is in use.

    A restored backup has forgotten what happened after it was made, so resuming from it can repeat an effect.

    \b
    Example:
      bide backup monday.db
    """
    if not isinstance(call.store, SQLiteStore):
        advice = ""
        if isinstance(call.store, PostgresStore):
            advice = f" For PostgreSQL, use `pg_dump --schema={call.store.schema}`, or point-in-time recovery."
        elif isinstance(call.store, RedisStore):
            advice = " For Redis, use `redis-cli --rdb FILE`."
        raise click.UsageError(f"Only a SQLite store can be backed up by bide.{advice}")
    call.wait(call.store.backup(file))
    if call.json:
        return call.screen.json({"store": str(call.store.path), "backup": file})
    call.screen.say(f"Copied {call.store.path} to {file}.")


COMMANDS = [runs, show, cancel, abandon, prune, backup]
