"""Customer support in FastAPI. A manager approves a refund days later, across deploys, while the customer talks on.

    pip install fastapi uvicorn
    export SUPPORT_KEYS='{"<SHA-256 of a bearer token>": {"tenant": "acme", "user": "mei", "role": "customer"}}'
    uvicorn support_service:app --timeout-graceful-shutdown 5

Uvicorn waits for open streams before it lets the runner drain, hence the timeout. With a PostgreSQL URL in BIDE_STORE,
any number of machines can serve this. Replace `authenticate` and `Orders` with your own, and limit request sizes and
rates in your proxy.
"""

import hashlib
import json
import logging
import os
import sys
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Annotated, Any, Literal

from fastapi import Depends, FastAPI, HTTPException, Path, Query, Request
from fastapi.responses import JSONResponse, StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer
from pydantic import BaseModel, Field

import bide
from bide import Agent, Approve, Context, Reject, Runner, ToolError, tool
from bide.stores import RunInfo

MODEL = os.environ.get("BIDE_MODEL") or sys.exit("Set BIDE_MODEL to a model, such as openai:gpt-5.")
PAID: dict[tuple[str, str | None, str], int] = {("acme", "mei", "A-1"): 4200}
REFUNDS: dict[str, tuple[tuple[str, str | None, str], int]] = {}


@dataclass
class Orders:
    """One customer's orders. The model can't name another's, since this comes from the run and not from its words."""

    tenant: str
    user: str | None

    async def refund(self, order_id: str, cents: int, key: str) -> None:
        order = self.tenant, self.user, order_id
        refunded = sum(amount for other, (of, amount) in REFUNDS.items() if of == order and other != key)
        if refunded + cents > PAID.get(order, 0):
            raise ToolError("The customer has no such order, or not that much is left to refund.")
        REFUNDS[key] = order, cents


def make_deps(run: RunInfo) -> Orders:
    return Orders(run.tenant, run.user_id)


@tool(confirm=True, confirm_ttl=timedelta(days=7), idempotent=True)
async def refund(order_id: str, cents: Annotated[int, Field(gt=0)], ctx: Context[Orders]) -> str:
    """Refund an order, or a part of it."""
    await ctx.deps.refund(order_id, cents, ctx.idempotency_key)  # The key makes it safe to repeat after a crash.
    return "Refunded."


agent = Agent("support", model=MODEL, instruction="Help the customer. A manager approves refunds.", tools=[refund])


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    async with Runner(agent, make_deps=make_deps, recover=True) as app.state.runner:
        yield
        await app.state.runner.drain(timeout=20)


app = FastAPI(lifespan=lifespan)


@dataclass
class Caller:
    runner: Runner  # It sees only the caller's tenant.
    user: str


def authenticate(role: Literal["customer", "chat"]) -> Any:
    async def check(bearer: Annotated[HTTPAuthorizationCredentials, Depends(HTTPBearer())]) -> Caller:
        keys = json.loads(os.environ.get("SUPPORT_KEYS", "{}"))
        if not (key := keys.get(hashlib.sha256(bearer.credentials.encode()).hexdigest())):
            raise HTTPException(401)
        if key["role"] != role:
            raise HTTPException(403)
        return Caller(app.state.runner.scoped(key["tenant"]), key["user"])

    return Depends(check)


Customer = Annotated[Caller, authenticate("customer")]
ManagersChat = Annotated[Caller, authenticate("chat")]  # The tenant's chat system, which vouches for who clicked.
Conversation = Annotated[str, Path(pattern=r"^[A-Za-z0-9_-]{1,64}$")]


class Said(BaseModel):
    text: str = Field(min_length=1, max_length=10_000)


@app.post("/conversations/{conversation}")
async def say(conversation: Conversation, said: Said, caller: Customer) -> StreamingResponse:
    session_id = f"{caller.user}/{conversation}"
    run = caller.runner.run(said.text, session_id=session_id, user_id=caller.user, if_busy="alongside")
    events = aiter(run)  # Before it starts, so that no delta is missed.
    await run.start()

    async def stream() -> AsyncIterator[str]:
        """The run goes on if the customer leaves. Tool calls and errors are not for their eyes."""
        try:
            async for event in events:
                match event.type:
                    case "text_delta":
                        yield f"event: text\ndata: {json.dumps(event.text)}\n\n"
                    case "retry":
                        yield "event: discard\ndata: null\n\n"
                    case "run_end":
                        yield f"event: end\ndata: {json.dumps(event.status)}\n\n"
        except Exception:
            logging.exception("Run %s failed", run.run_id)

    return StreamingResponse(stream(), media_type="text/event-stream")


@app.get("/conversations/{conversation}")
async def transcript(conversation: Conversation, caller: Customer) -> list[dict[str, str]]:
    session = await caller.runner.get_session(f"{caller.user}/{conversation}", user_id=caller.user, last=0)
    return [{"role": each.role, "text": each.text} for each in session.messages if each.text and each.role != "tool"]


@app.delete("/me", status_code=204)
async def erase(caller: Customer) -> None:
    await caller.runner.delete_user(caller.user)


@app.get("/approvals")
async def approvals(caller: ManagersChat, limit: Annotated[int, Query(ge=1, le=10_000)] = 100) -> list[dict[str, Any]]:
    """Newest first."""
    return [
        {"run_id": run.run_id, "id": asked.id, "user": run.user_id, "refund": asked.args, "until": asked.expires_at}
        for run in await caller.runner.list_runs(status="paused", limit=limit)
        for asked in (await caller.runner.get(run.run_id)).interrupts
    ]


class Decision(BaseModel):
    run_id: str
    id: str
    manager: str
    approved: bool
    reason: str = Field("", max_length=1000)


@app.post("/webhooks/decision", status_code=202)
async def decide(decision: Decision, caller: ManagersChat) -> None:
    """It returns once the answer is stored. A second delivery gets 409, and changes nothing."""
    answer = Approve() if decision.approved else Reject(decision.reason)
    await caller.runner.resume(decision.run_id, {decision.id: answer}, by=decision.manager).start()


@app.exception_handler(bide.BideError)
async def refuse(request: Request, error: bide.BideError) -> JSONResponse:
    match error:
        case bide.UsageError():
            status = 400
        case bide.RunNotFound() | bide.SessionNotFound():
            status = 404
        case bide.RunBusy() | bide.RunFinished() | bide.SessionBusy() | bide.UnknownInterrupt():
            status = 409
        case bide.InterruptExpired():
            status = 410
        case _:
            raise error
    return JSONResponse({"error": type(error).__name__}, status)
