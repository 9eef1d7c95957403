"""An agent as an MCP tool, seen through the `mcp` package's client."""

import asyncio
import json
import re
import shlex
import signal
import subprocess
import sys

import httpx2
import pytest
from mcp import Client
from pydantic import BaseModel

from bide import Context, Image, Runner, ToolCall, UsageError, tool
from bide.cli import main
from bide.compose import Chain
from bide.mcp import McpServer, McpToolset
from tests.mcp_tools.support import PATIENCE, told, until
from tests.support import answer, custom, scripted

TOKEN = "0123456789abcdef"
BUYER = '''
import os
from bide import Agent, ToolCall, tool
from bide.testing import ScriptedModel

print("Importing")

@tool(confirm=True)
def pay() -> str:
    """Pay the bill."""
    return "Paid."

def look() -> str:
    print("Looking")
    os.system("echo Child; cat")
    return "A bill."

def reply(request):
    return [ToolCall("look"), ToolCall("pay"), request.messages[-1].text][len(request.messages) // 2]

agent = Agent("buyer", model=ScriptedModel(*[reply] * 9), tools=[look, pay])
'''


class Order(BaseModel):
    item: str
    count: int


def double(order: Order) -> Order:
    return Order(item=order.item, count=2 * order.count)


def client_of(root, store="memory"):
    return Client(McpServer(Runner(root, store=store)).server)


async def test_a_graph_takes_and_gives_its_types():
    async with client_of(Chain("double it").append(double).compile()) as client:
        first, _ = (await client.list_tools()).tools
        assert (first.name, first.input_schema["required"]) == ("double_it", ["item", "count"])
        result = await client.call_tool("double_it", {"item": "tea", "count": 2})
        assert result.structured_content == json.loads(result.content[0].text) == {"item": "tea", "count": 4}
        refused = await client.call_tool("double_it", {"item": "tea"})
        assert refused.is_error and "'count' is a required" in refused.content[0].text


async def test_media_in_an_output_become_content():
    async def draw(ctx: Context, request: str) -> Image:
        return Image.from_bytes(b"\x89PNG\r\n\x1a\n")

    async with client_of(custom(draw)) as client:
        result = await client.call_tool("custom", {"request": "A dot."})
    assert (result.content[1].type, result.content[1].data) == ("image", "iVBORw0KGgo=")


async def test_a_pause_is_reported_and_no_tool_can_answer_it(store):
    paid = []
    agent = scripted(ToolCall("pay"), "Paid.", tools=[tool(lambda: paid.append(1), name="pay", confirm=True)])
    async with client_of(agent, store) as client:
        assert [each.name for each in (await client.list_tools()).tools] == ["agent", "agent_result"]
        paused = await client.call_tool("agent", {"request": "Pay."})
        run = {"run_id": paused.meta["bide/run_id"]}
        assert run["run_id"] in paused.content[0].text and "pay needs approval" in paused.content[0].text
        assert (await client.call_tool("agent_result", run | {"approve": True})).content == paused.content
        assert paid == []
    runner = Runner(agent, store=store)
    await answer(runner, await runner.get(run["run_id"]), True)
    async with client_of(agent, store) as client:
        assert (await client.call_tool("agent_result", run)).content[0].text == "Paid."


async def test_other_runs_in_the_store_cant_be_read(store):
    agent = scripted("Private.")
    await Runner(agent, store=store).run("Hi.", run_id="po-1")
    await Runner(scripted("Private.", name="other"), store=store).run("Hi.", run_id="mcp-1")
    async with client_of(agent, store) as client:
        for run_id in ("po-1", "mcp-1", "mcp-2", "mcp-\n"):
            result = await client.call_tool("agent_result", {"run_id": run_id})
            assert result.content[0].text == McpServer.unknown_run_text


@pytest.mark.parametrize("error", [ValueError("hush"), UsageError("hush")])
async def test_a_failure_keeps_its_message_from_the_caller(error, caplog):
    async with client_of(scripted(error)) as client:
        result = await client.call_tool("agent", {"request": "Hi."})
    assert result.is_error and result.meta["bide/status"] == "failed"
    assert "hush" not in result.model_dump_json() and "hush" in caplog.text


async def test_a_caller_that_leaves_stops_its_run_at_a_safe_point(store):
    started, release = asyncio.Event(), asyncio.Event()

    async def pay() -> str:
        started.set()
        await release.wait()
        return "Paid."

    runner = Runner(scripted(ToolCall("pay"), "Done.", tools=[pay]), store=store)
    async with Client(McpServer(runner).server) as client:
        call = asyncio.create_task(client.call_tool("agent", {"request": "Pay."}))
        await started.wait()
        call.cancel()
        await asyncio.wait([call], timeout=0)
        release.set()
        await asyncio.wait([call])
    [info] = await runner.list_runs()
    assert info.status == "cancelled"
    assert (await runner.resume(info.run_id)).output == "Done."


async def test_over_http_only_the_token_gets_in():
    urls = []
    server = McpServer(Runner(scripted("Hello."), store="memory"))
    serving = asyncio.create_task(server.serve_http(0, TOKEN, urls.append))
    await until(lambda: urls)
    async with httpx2.AsyncClient() as http:
        for headers in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": TOKEN}):
            assert (await http.post(urls[0], json={}, headers=headers)).status_code == 401
        assert (await http.get(urls[0], headers={"Authorization": f"Bearer {TOKEN}"})).status_code == 405
    toolset = McpToolset(url=urls[0], headers={"Authorization": f"Bearer {TOKEN}"})
    assert await told(toolset, ToolCall("agent", {"request": "Hi."})) == ["Hello."]
    await toolset.close()
    serving.cancel()
    await asyncio.wait([serving])
    assert serving.cancelled()


@pytest.mark.parametrize("ending", ["end of input", "signal"])
def test_the_command_keeps_its_output_for_the_protocol_and_a_person_resumes(tmp_path, monkeypatch, ending):
    (tmp_path / "buyer.py").write_text(BUYER)
    monkeypatch.delenv("BIDE_STORE")
    bide, pipes = [sys.executable, "-m", "bide"], dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*bide, "mcp", "buyer.py"], cwd=tmp_path, text=True, **pipes) as process:

        def ask(method, **params):
            print(json.dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params}), file=process.stdin)
            process.stdin.flush()
            return json.loads(process.stdout.readline())["result"]

        ask("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo={"name": "t", "version": "1"})
        paused = ask("tools/call", name="buyer", arguments={"request": "Pay."})
        if ending == "signal":
            process.send_signal(signal.SIGTERM)
            assert process.wait(PATIENCE) == 130
        else:
            resume = shlex.split(re.search(r"bide (resume \S+ --store \S+)", paused["content"][0]["text"])[1])
            subprocess.run([*bide, *resume, "--approve"], check=True, capture_output=True, timeout=PATIENCE)
            done = ask("tools/call", name="buyer_result", arguments={"run_id": resume[1]})
            assert done["content"][0]["text"] == "Paid."
        assert process.communicate(timeout=PATIENCE) == ("", "Importing\nLooking\nChild\n")
        assert process.returncode == (130 if ending == "signal" else 0)


@pytest.mark.parametrize(("token", "said"), [("", "Set BIDE_MCP_TOKEN"), ("short", "16 or more")])
def test_http_needs_a_token(tmp_path, monkeypatch, capsys, token, said):
    (tmp_path / "served.py").write_text(BUYER)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv("BIDE_MCP_TOKEN", token)
    assert main(["mcp", str(tmp_path / "served.py"), "--port", "0"]) == 2
    assert said in capsys.readouterr().err


def test_without_the_extra_the_command_names_it():
    code = "import sys; sys.modules['mcp'] = None; from bide.cli import main; sys.exit(main(['mcp', 'x.py']))"
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, timeout=PATIENCE)
    assert done.returncode == 2 and "bide[mcp]" in done.stderr
