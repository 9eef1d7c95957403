"""The support service, through ASGI. Each `serving` is a deploy, which shares only the store with the one before."""

import asyncio
import hashlib
import json
import re
import runpy
from contextlib import asynccontextmanager
from pathlib import Path
from types import SimpleNamespace

import httpx2
import pytest

from bide import ModelError, ToolCall
from bide.runner import Archive
from bide.testing import ScriptedModel

EXAMPLE = Path(__file__).parent.parent / "examples/support_service.py"
REFUND = ToolCall("refund", {"order_id": "A-1", "cents": 4200})
TOKENS = "acme.mei.customer", "acme.bo.customer", "acme.bot.chat", "other.mei.customer", "other.bot.chat"
MEI, BO, CHAT, OTHER_MEI, OTHER_CHAT = ({"Authorization": f"Bearer {token}"} for token in TOKENS)


@pytest.fixture(autouse=True)
def _environment(monkeypatch):
    fields = "tenant", "user", "role"
    keys = {hashlib.sha256(t.encode()).hexdigest(): dict(zip(fields, t.split("."), strict=True)) for t in TOKENS}
    monkeypatch.setenv("SUPPORT_KEYS", json.dumps(keys))
    monkeypatch.setenv("BIDE_MODEL", "openai:unused")


@asynccontextmanager
async def serving(*replies):
    example = SimpleNamespace(**runpy.run_path(str(EXAMPLE)))
    example.agent.model = ScriptedModel(*replies)
    async with (
        httpx2.AsyncClient(transport=httpx2.ASGITransport(example.app), base_url="http://support") as example.http,
        example.lifespan(example.app),
    ):
        yield example


async def say(service, text, who=MEI):
    response = await service.http.post("/conversations/c", json={"text": text}, headers=who)
    return [(kind, json.loads(data)) for kind, data in re.findall(r"event: (.*)\ndata: (.*)", response.text)]


async def waiting(service, who=CHAT):
    return (await service.http.get("/approvals", headers=who)).json()


async def decide(service, approval, who=CHAT, approved=True):
    body = {"run_id": approval["run_id"], "id": approval["id"], "manager": "manager-1", "approved": approved}
    return (await service.http.post("/webhooks/decision", json=body, headers=who)).status_code


async def completed(run_id):
    async with Archive() as archive, asyncio.timeout(20):
        while (await archive.scoped("acme").info(run_id)).status != "completed":
            await asyncio.sleep(0.01)
        return [event async for event in archive.scoped("acme").events(run_id)]


async def test_a_refund_is_approved_after_a_deploy_while_the_customer_talks_on():
    async with serving(REFUND, "Not yet.") as service:
        assert await say(service, "Refund A-1") == [("end", "paused")]
        assert await say(service, "Any news?") == [("text", "Not"), ("text", " yet."), ("end", "completed")]
        [approval] = await waiting(service)
        assert approval["refund"] == REFUND.arguments and approval["until"] and not service.REFUNDS
    async with serving("It is refunded.") as service:
        assert await decide(service, approval) == 202
        events = await completed(approval["run_id"])
        assert [event.by for event in events if event.type == "answered"] == ["manager-1"]
        assert await decide(service, approval) == 409
        assert list(service.REFUNDS.values()) == [(("acme", "mei", "A-1"), 4200)]
        transcript = (await service.http.get("/conversations/c", headers=MEI)).json()
        assert sorted(each["text"] for each in transcript) == ["Any news?", "It is refunded.", "Not yet.", "Refund A-1"]


async def test_a_run_that_a_deploy_drained_is_finished_by_the_next():
    async with serving(REFUND) as service:
        await say(service, "Refund A-1")
        [approval] = await waiting(service)
        await service.app.state.runner.drain()
        assert await decide(service, approval) == 202
    async with serving("It is refunded.") as later:
        await completed(approval["run_id"])
    assert len(service.REFUNDS | later.REFUNDS) == 1


@pytest.mark.parametrize(("who", "approved", "told"), [(MEI, False, "reject"), (BO, True, "no such order")])
async def test_nothing_is_refunded_if_rejected_or_for_another_customers_order(who, approved, told):
    async with serving(REFUND, "Sorry.") as service:
        await say(service, "Refund A-1", who)
        [approval] = await waiting(service)
        await decide(service, approval, approved=approved)
        await completed(approval["run_id"])
        assert told in service.agent.model.requests[-1].messages[-1].text and not service.REFUNDS


async def test_an_approval_after_the_deadline_is_refused():
    async with serving(REFUND, "Nobody approved it.") as service:
        service.refund.confirm_ttl = 1e-6
        await say(service, "Refund A-1")
        [run] = await service.app.state.runner.scoped("acme").list_runs()
        [asked] = [event.interrupt for event in await completed(run.run_id) if event.type == "interrupted"]
        assert await decide(service, {"run_id": run.run_id, "id": asked.id}) == 410
        assert not service.REFUNDS


async def test_a_credential_reaches_only_its_own():
    async with serving(REFUND) as service:
        await say(service, "Refund A-1")
        [approval] = await waiting(service)
        callers = {"Authorization": "Bearer wrong"}, MEI, OTHER_CHAT
        assert [await decide(service, approval, who) for who in callers] == [401, 403, 404]
        assert await waiting(service, OTHER_CHAT) == []
        for who in BO, OTHER_MEI:
            assert (await service.http.get("/conversations/c", headers=who)).status_code == 404
            await service.http.delete("/me", headers=who)
        assert await waiting(service) == [approval]


async def test_erasing_a_user_leaves_nothing_to_read_or_approve(tmp_path):
    async with serving(REFUND) as service:
        await say(service, "Refund A-1 to 12 Secret Street")
        [approval] = await waiting(service)
        assert (await service.http.delete("/me", headers=MEI)).status_code == 204
        assert (await service.http.get("/conversations/c", headers=MEI)).status_code == 404
        assert await decide(service, approval) == 404
    assert not [file for file in tmp_path.glob("default.db*") if b"Secret Street" in file.read_bytes()]


async def test_a_failure_is_logged_and_not_shown(caplog):
    async with serving(ModelError("Private detail"), "Hello.") as service:
        assert await say(service, "Hi") == [("end", "failed")]
        assert "Private detail" in caplog.text
        assert (await say(service, "Hi"))[-1] == ("end", "completed")
