"""Stopping a run at one spot, in each way that there is."""

import asyncio
from typing import Any

import pytest

from bide import Approve, BaseAgent, Context, Result, Runner, Store, ToolCall, tool
from tests.support import Crash
from tests.teams import Gate, resume

WORK = ToolCall("work")
every_stop = pytest.mark.parametrize("how", ["approval", "question", "cancel", "cancel now", "crash", "failure"])


class Stop:
    """`work` is a tool that stops the run the first time. Its agent needs `tool_errors="raise"`."""

    def __init__(self, how: str) -> None:
        self.how, self.done, self._gate, self._resumed = how, 0, Gate(), False
        self.work = tool(self._work, name="work", confirm=how == "approval", idempotent=True)

    async def _work(self, ctx: Context) -> str:
        if self.how == "question":
            ctx.interrupt("Go on?")
        elif not self._resumed:
            if self.how in ("crash", "failure"):
                raise Crash if self.how == "crash" else ConnectionError
            await self._gate.hold()
        self.done += 1
        return "worked"

    async def and_resume(self, root: BaseAgent, store: Store) -> Result[Any]:
        async with Runner(root, store=store) as runner:
            run = runner.run("go", run_id="r")
            if self.how.startswith("cancel"):
                await run.start()
                await self._gate.reached()
                cancelling = asyncio.ensure_future(run.cancel("now" if "now" in self.how else "safe_point"))
                await asyncio.sleep(0)
                if "now" not in self.how:
                    self._gate.open()
                await cancelling
            elif self.how in ("crash", "failure"):
                with pytest.raises((Crash, ConnectionError)):
                    await run
            else:
                await run
            stopped = await runner.get("r")
        assert stopped.status == {"ca": "cancelled", "cr": "crashed", "fa": "failed"}.get(self.how[:2], "paused")
        self._resumed = True
        result = await resume(root, store, stopped, *{"approval": [Approve()], "question": ["yes"]}.get(self.how, []))
        assert self.done == 1
        return result
