"""Tools that steer a run. They have no effects, so a crash never leaves their outcome unknown."""

from bide.context import Context
from bide.tools.base import Tool


class _Exit(Tool):
    name, replayed = "exit", True

    async def run(self, final_result: str, ctx: Context) -> str:
        """End the whole task, with final_result as the answer to the user."""
        ctx.exit()
        return final_result


class _ExitLoop(Tool):
    name, replayed = "exit_loop", True

    async def run(self, ctx: Context) -> str:
        """Leave the loop. Call this only when no further round is needed."""
        ctx.break_loop()
        return "OK"


class _AskUser(Tool):
    name, replayed = "ask_user", True

    async def run(self, question: str, ctx: Context) -> str:
        """Ask the user a question, and get the answer."""
        return ctx.interrupt(question, answer=str)


exit: Tool = _Exit()
exit_loop: Tool = _ExitLoop()
ask_user: Tool = _AskUser()
