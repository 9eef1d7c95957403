"""The `bide` command."""

import logging
import os
import signal
from collections.abc import Sequence

import click

from bide import InvalidAnswer, UsageError
from bide.cli import executing, managing, mcp, worker
from bide.cli.invocation import CANCELLED, FAILED, MISUSED, Invocation, common_options
from bide.cli.screen import LogLines, OutputError, Screen


@click.group(
    commands=[*executing.COMMANDS, *managing.COMMANDS, *mcp.COMMANDS, *worker.COMMANDS],
    params=common_options(),
    context_settings={"help_option_names": ["-h", "--help"]},
)
@click.version_option(package_name="bide", message="bide %(version)s")
def bide() -> None:
    """Run agents whose runs can pause, be stopped or crash, and go on later in another process.

    \b
    Examples:
      bide demo
      bide run buyer.py "Pay Acme 25000" --run-id po-1
      bide resume po-1 --approve
      bide show po-1

    Exit status: 0 completed, 3 paused, 130 cancelled, 1 failed, 2 bad usage.
    """


def main(arguments: Sequence[str] | None = None) -> int:
    """Run one command, and return its exit status."""
    call = Invocation(Screen())
    logger, log_lines = logging.getLogger("bide"), LogLines(call.screen)
    logger.addHandler(log_lines)
    logger.propagate = False
    on_sigterm = signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        return _dispatch(arguments, call)
    finally:
        call.close()
        signal.signal(signal.SIGTERM, on_sigterm)
        logger.removeHandler(log_lines)
        logger.propagate = True


def _dispatch(arguments: Sequence[str] | None, call: Invocation) -> int:
    try:
        return bide.main(arguments, "bide", standalone_mode=False, obj=call) or 0
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return MISUSED
    except click.UsageError as error:
        call.screen.error(error.format_message())
        return MISUSED
    except click.Abort:
        return CANCELLED
    except Exception as error:
        call.screen.error(error)
        if isinstance(error, OutputError):  # Or Python tries again as it exits, and complains.
            os.dup2(os.open(os.devnull, os.O_WRONLY), call.screen.out.fileno())
        return MISUSED if isinstance(error, UsageError | InvalidAnswer) else FAILED
