"""The demo's narrator. It executes no agent: it starts `bide run` and `bide resume`, and checks what they left."""

import os
import secrets
import shlex
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path

import click

from bide import BideError, Result
from bide.cli import pauses
from bide.cli.driver import handling_signals
from bide.cli.invocation import CANCELLED, FAILED, PAUSED, Invocation
from bide.demo import ledger
from bide.demo.models import REJECTION, REQUEST, Recording
from bide.models import resolve_model
from bide.stores import SQLiteStore


def tour(call: Invocation, request: str | None, model: str | None, reject: bool) -> int:
    if model:
        resolve_model(model)
    elif request not in (None, REQUEST):
        raise click.UsageError(f"The recording only knows {REQUEST!r} For another request, give --model or BIDE_MODEL.")
    if hasattr(signal, "SIGHUP"):  # Closing the terminal must leave nothing behind either.
        signal.signal(signal.SIGHUP, lambda *_: signal.raise_signal(signal.SIGTERM))
    with tempfile.TemporaryDirectory(prefix="bide-demo-") as folder:
        demo = _Tour(call, Path(folder), model, reject)
        try:
            return demo.lead(request or REQUEST)
        finally:
            call.wait(call.store.close())


class _Tour:
    def __init__(self, call: Invocation, folder: Path, model: str | None, reject: bool) -> None:
        if not call.store_url:
            call.store = SQLiteStore(folder / "bide.db")
        if not isinstance(call.store, SQLiteStore):
            raise click.UsageError("The demo's processes share a SQLite store. Give --store sqlite:///PATH, or none.")
        self._call, self._model, self._reject = call, model, reject
        self._say = call.screen.note if call.json else call.screen.say
        self._run_id, self._ledger = f"demo-{secrets.token_hex(3)}", folder / "ledger"
        self._pids: list[int] = []
        self._environment = os.environ | {
            "BIDE_STORE": f"sqlite:///{call.store.path}",
            "BIDE_MODEL": model or "",
            ledger.VARIABLE: str(self._ledger),
        }

    def lead(self, request: str) -> int:
        call = self._call
        self._introduce()
        prompt = ["--", request] if request.startswith("-") else [request]
        status = self._process("run", "bide.demo.purchase:agent", "--run-id", self._run_id, *prompt)
        while status == PAUSED:
            self._say((f"\nProcess {len(self._pids)} has exited. The run now exists only in SQLite.", "bold"))
            try:
                answer = ["--approve"] if self._approves() else ["--reject", REJECTION]
            except (KeyboardInterrupt, EOFError):
                break
            status = self._process("resume", self._run_id, *answer)
        if status and not call.store_url:
            self._say("The demo's temporary store is deleted now. With --store, the run can be resumed.")
        if call.json:
            call.screen.json(call.wait(call.archive.get(self._run_id)))
        if not status:
            self._conclude(call.wait(call.archive.get(self._run_id)))
        return status if status in (0, PAUSED, CANCELLED) else FAILED

    def _introduce(self) -> None:
        self._say(("A purchase approval that outlives its process", "bold"))
        self._say("An assessor rates the purchase, and an approver submits it. Over 5,000 yuan needs a person.")
        if not self._model:
            recording = Recording.load()
            self._say(f"No model is set, so this replays a recording of {recording.model} ({recording.licence}).")
            self._say("The tools, the store and the processes are real. Give --model to use a live model.")

    def _approves(self) -> bool:
        if self._reject:
            self._say("The demo rejects the purchase, as --reject asks.")
            return False
        if self._call.can_ask:
            return pauses.is_yes(pauses.read_fresh(self._call.screen, "Approve the purchase? [y/N] "))
        self._say("There is no terminal to ask on, so the demo approves the purchase.")
        return True

    def _process(self, name: str, *arguments: str) -> int:
        """Run one `bide` command to its end. With no input it can't ask, so a pause ends it."""
        call, screen = self._call, self._call.screen
        words = [name, "--store", call.store_url, *arguments] if call.store_url else [name, *arguments]
        self._say((f"\nProcess {len(self._pids) + 1}", "bold"), (f"  $ bide {shlex.join(words)}", "dim"))
        with (
            subprocess.Popen(
                [sys.executable, "-P", "-m", "bide", *["--traceback"] * screen.tracebacks, *words],
                env=self._environment,
                stdin=subprocess.DEVNULL,
                stdout=screen.err if call.json else screen.out,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # So that it gets each signal once, from here.
            ) as process,
            handling_signals(process.terminate),
        ):
            self._pids.append(process.pid)
            return process.wait()

    def _conclude(self, result: Result) -> None:
        entries = ledger.read(self._ledger)
        self._say(("\nThe ledger", "bold"), ("  Each call wrote its own line as it executed.", "dim"))
        for entry in entries:
            self._say(f"  process {self._pids.index(entry.pid) + 1}", (f"  pid {entry.pid}  ", "dim"), entry.what)
        self._say()
        if repeats := [what for (what, _), times in Counter(entry[1:] for entry in entries).items() if times > 1]:
            raise BideError(f"The ledger shows that {repeats[0]} ran twice. That is a fault in bide.")
        submissions = sum(entry.what == "tool submit_purchase" for entry in entries)
        paused = len(self._pids) > 1
        if "risk" not in result.state or not (submissions or paused):
            missing = "submit_purchase" if "risk" in result.state else "assess_risk"
            raise BideError(f"The model made no valid call of {missing}, so the demo failed. Try a larger model.")
        if submissions > 1:
            raise BideError(f"The model submitted the purchase in {submissions} separate calls. Try a larger model.")
        fate = "was submitted once" if submissions else "was rejected, and never submitted"
        how = "" if paused else ", and needed no approval"
        purchase = f"{result.state['amount']:,.0f} yuan, {result.state['risk']} risk"
        self._say(("Nothing ran twice. ", "green"), f"The purchase ({purchase}) {fate}{how}.")
        if self._call.store_url:
            self._say(f"See it as a tree: {self._call.command('show', self._run_id)}")
