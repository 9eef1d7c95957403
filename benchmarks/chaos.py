"""Runs with approvals through real workers, on a PostgreSQL that this script starts on loopback. It needs Linux.

    python benchmarks/chaos.py                  # Kill, freeze and restart. Exits with 1 if a promise is broken.
    python benchmarks/chaos.py --measure 1 2    # No faults: runs a second with so many workers, and what a run costs.

This file is also the workers' target.
"""

import argparse
import asyncio
import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from collections import Counter
from pathlib import Path

from bide import Agent, Approve, Reject, Runner, ToolCall, tool
from bide.testing import ScriptedModel

FAULTS = "kill", "freeze", "crash PostgreSQL", "kill", "restart PostgreSQL", "drain", "kill and crash PostgreSQL"
TENANTS = 10
IN_FLIGHT = 100


async def take_time():
    if longest := float(os.environ["CHAOS_DELAY"]):
        await asyncio.sleep(random.uniform(0, longest))


@tool(confirm=True)
async def refund(order: int) -> str:
    """Pay an order back."""
    await take_time()
    with open(os.environ["CHAOS_EFFECTS"], "a") as effects:
        effects.write(f"{order} {os.getpid()}\n")
    await take_time()
    return "Refunded."


async def reply(request):
    await take_time()
    last = request.messages[-1]
    return "That is settled now. " * 5 if last.tool_results else ToolCall("refund", {"order": int(last.text)})


class Model:
    def generate(self, messages, **options):
        return ScriptedModel(reply).generate(messages, **options)

    def stream(self, messages, **options):
        return ScriptedModel(reply).stream(messages, **options)


agent = Agent("support", model=Model(), tools=[refund])


def is_approved(order):
    return order % 20 != 0


class Site:
    """A store, its workers, and the web service's side."""

    def __init__(self, server, lease, delay):
        self.server, self.workers, self.started = server, {}, 0
        self.url = server.new_url(lease=lease)
        self.runner = Runner(agent, store=self.url, remote=True)
        self.schema = self.runner.store.schema
        self._effects, self.log = server.folder / f"{self.schema}.effects", server.folder / f"{self.schema}.log"
        self._effects.touch()
        self._environment = {"BIDE_STORE": self.url, "CHAOS_EFFECTS": str(self._effects), "CHAOS_DELAY": str(delay)}

    async def __aenter__(self):
        return self

    async def __aexit__(self, *error):
        for pid in list(self.workers):
            self.kill(pid)
        await self.runner.close()

    async def staff(self, count):
        with self.log.open("ab") as log:
            while len(self.workers) < count:
                command = [sys.executable, "-m", "bide", "worker", f"{__file__}:agent"]
                worker = subprocess.Popen(command, env=os.environ | self._environment, stdout=log, stderr=log)
                self.workers[worker.pid], self.started = worker, self.started + 1
        while self.log.read_text().count("Working on") < self.started:
            self.check_workers()
            await asyncio.sleep(0.05)

    def check_workers(self):
        if any(worker.poll() is not None for worker in self.workers.values()):
            raise ChildProcessError(f"A worker has exited by itself:\n{self.log.read_text()[-3000:]}")

    def kill(self, pid):
        self.workers[pid].kill()
        self.workers.pop(pid).wait()

    def effects(self):
        """Pairs of an order and the process that refunded it."""
        return [tuple(map(int, line.split())) for line in self._effects.read_text().split("\n")[:-1]]

    def runner_of(self, order):
        return self.runner.scoped(f"tenant-{order % TENANTS}")

    async def serve(self, order):
        runner = self.runner_of(order)
        [question] = (await runner.run(str(order), run_id=str(order))).interrupts
        await runner.resume(str(order), {question.id: Approve() if is_approved(order) else Reject()}, by="manager")

    async def serve_all(self, orders):
        waiting = iter(orders)

        async def client():
            for order in waiting:
                await self.serve(order)

        await asyncio.gather(*(client() for _ in range(IN_FLIGHT)))

    async def holds(self):
        query = f"SELECT id, owner FROM {self.schema}.runs WHERE status = 'running'"
        return set(await asyncio.to_thread(self.server.ask, query))

    async def inject(self, fault):
        """Returns once every run that was executing has ended its stretch or has a new owner."""
        victim, began = self.effects()[-1][1], time.monotonic()
        if "kill" in fault:
            self.kill(victim)
        elif fault in ("freeze", "drain"):
            self.workers[victim].send_signal(signal.SIGSTOP if fault == "freeze" else signal.SIGTERM)
        if "PostgreSQL" in fault:
            await asyncio.to_thread(self.server.restart, crash="crash" in fault)
        await asyncio.sleep(0.1)  # For a claim that was on its way.
        held, most_stuck = await self.holds(), 0
        while held := held & await self.holds():
            if time.monotonic() - began > self.runner.store.lease / 2:
                most_stuck = max(most_stuck, len(held))
            await asyncio.sleep(0.1)
        print(f"{fault:26} {most_stuck:3} runs stuck, all moved on after {time.monotonic() - began:4.1f} s", flush=True)
        if fault == "freeze":
            self.workers[victim].send_signal(signal.SIGCONT)
        elif fault == "drain":
            if status := await asyncio.to_thread(self.workers[victim].wait, 60):
                raise ChildProcessError(f"A drained worker exited with {status}.")
            del self.workers[victim]

    async def verdict(self, orders):
        """Returns what is wrong."""
        effects, endings, problems = Counter(order for order, _ in self.effects()), Counter(), []
        for order in orders:
            try:
                result = await self.runner_of(order).get(str(order))
                ending = " ".join([result.status, *(each.kind for each in result.interrupts)])
            except Exception as error:
                ending = f"lost ({type(error).__name__})"
            endings[ending] += 1
            due = int(is_approved(order))
            if effects[order] not in {"completed": [due], "paused unknown_outcome": [0, due]}.get(ending, []):
                problems.append(f"Run {order} is {ending}, with {effects[order]} effects.")
        repeated = sum(count > 1 for count in effects.values())
        print(f"{len(orders)} runs: {dict(endings)}; {effects.total()} effects, {repeated} of them repeated")
        return problems


async def chaos(server, options):
    orders, problems = range(options.runs), []
    async with Site(server, options.lease, delay=0.3) as site:
        try:
            async with asyncio.timeout(options.timeout), asyncio.TaskGroup() as waves:
                for index, fault in enumerate(FAULTS):
                    await site.staff(3)
                    wave, before = orders[index :: len(FAULTS)], len(site.effects())
                    serving = waves.create_task(site.serve_all(wave))
                    while len(site.effects()) < before + len(wave) // 4:
                        await asyncio.sleep(0.02)
                    await site.inject(fault)
                    await serving
                    site.check_workers()
        except Exception as error:
            problems.append(f"It broke off: {error!r}\n{site.log.read_text()[-3000:]}")
        return problems + await site.verdict(orders)


def cpu_seconds(pid):
    """With its children, dead or alive."""
    with contextlib.suppress(OSError):
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
        return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK") + sum(map(cpu_seconds, children))
    return 0


def counters(site):
    [(transactions, writing, commits, wal, size)] = site.server.ask(f"""
        SELECT (SELECT sum(xact_commit) FROM pg_stat_database), pg_snapshot_xmax(pg_current_snapshot())::text::bigint,
            (SELECT count(*) FROM {site.schema}.journal), pg_current_wal_lsn() - '0/0',
            (SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables WHERE schemaname = '{site.schema}')
    """)
    return {
        "PostgreSQL CPU ms": 1000 * cpu_seconds(site.server.process.pid),
        "workers' CPU ms": 1000 * sum(map(cpu_seconds, site.workers)),
        "client CPU ms": 1000 * time.process_time(),
        "journal commits": commits,
        "writing transactions": writing,
        "all transactions": float(transactions),
        "WAL bytes": float(wal),
        "stored bytes": float(size),
    }


async def measure(server, options):
    problems, orders = [], range(IN_FLIGHT + options.runs)
    for count in options.measure:
        async with asyncio.timeout(options.timeout), Site(server, options.lease, delay=0) as site:
            await site.staff(count)
            await site.serve_all(orders[:IN_FLIGHT])  # To warm up.
            before, began = counters(site), time.monotonic()
            await site.serve_all(orders[IN_FLIGHT:])
            rate, after = options.runs / (time.monotonic() - began), counters(site)
            print(f"{count} workers: {rate:.0f} runs a second, at a load average of {os.getloadavg()[0]:.1f}. Per run:")
            for name, value in after.items():
                print(f"  {name:22}{(value - before[name]) / options.runs:10.1f}")
            problems += await site.verdict(orders)
    return problems


def main():
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))
    from tests.servers import Postgres

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--runs", type=int, default=1000)
    parser.add_argument("--lease", type=float, default=15, help="in seconds")
    parser.add_argument("--timeout", type=float, default=400, help="seconds after which it gives up")
    parser.add_argument("--measure", type=int, nargs="+", metavar="WORKERS")
    options = parser.parse_args()
    if options.runs < 100:
        parser.error("--runs must be 100 or more, so that each fault meets some.")
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it stops what it has started.
    with Postgres("-c", "max_connections=200") as server:
        print(f"PostgreSQL {server.ask('SHOW server_version')[0][0]}, load average {os.getloadavg()[0]:.1f}")
        problems = asyncio.run((measure if options.measure else chaos)(server, options))
    print(*problems[:20] or ["No run was lost, and no effect happened twice."], sep="\n")
    return bool(problems)


if __name__ == "__main__":
    sys.exit(main())
