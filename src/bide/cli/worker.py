"""The command that executes runs for remote runners."""

import os

import click

from bide import Runner
from bide.cli import configs, targets
from bide.cli.driver import until_signal
from bide.cli.invocation import Invocation, command
from bide.worker import CONCURRENCY, DRAIN_SECONDS, Worker


@command
@configs.takes_options
@click.argument("target")
@click.option(
    "--concurrency", type=click.IntRange(1), default=CONCURRENCY, metavar="N", help="Runs at once.", show_default=True
)
@click.option(
    "--drain-timeout",
    type=click.FloatRange(0),
    default=DRAIN_SECONDS,
    metavar="SECONDS",
    help="Time for runs to reach a safe point.",
    show_default=True,
)
def worker(call: Invocation, target: str, concurrency: int, drain_timeout: float) -> None:
    """Execute the runs of remote runners.

    TARGET is as for `bide run`, or else a Runner, which brings its store, plugins and make_deps. The store must be
    PostgreSQL. SIGTERM or Ctrl-C hands the runs on to other workers, and a second one exits at once.

    \b
    Examples:
      bide worker support.py --store postgresql://bide@db/support
      bide worker support.py:runner --concurrency 200
    """
    url = call.store_url or os.environ.get("BIDE_STORE")  # Before the target can change the environment.
    found, found_at = targets.load_runner_or_agent(target)
    if isinstance(found, Runner) and call.store_url:
        raise click.UsageError(f"{target} is a Runner, which has its own store, so leave out --store.")
    if not (url or isinstance(found, Runner)):
        raise click.UsageError("Workers need PostgreSQL. Give its URL with --store or BIDE_STORE.")
    runner = found if isinstance(found, Runner) else Runner(found, store=url, target=found_at)
    working = Worker(runner, concurrency=concurrency, drain_timeout=drain_timeout)

    async def work() -> None:
        async with runner:
            await working.run(call.screen.note)

    call.wait(until_signal(work()))


COMMANDS = [worker]
