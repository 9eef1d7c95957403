"""The example that introduces bide, in two real processes."""

import os
import subprocess
import sys

from bide import ToolCall
from tests.mock_openai import MockOpenAI

AGENT = '''
import asyncio

from bide import Agent, Approve, Context, Runner, tool

@tool(confirm=lambda args: args["amount"] > 5000)
def pay(vendor: str, amount: float, ctx: Context) -> str:
    """Pay a vendor.

    Args:
        vendor: Who is paid.
        amount: How much, in yuan.
    """
    ctx.state["paid"] = amount
    return f"Paid {vendor}."

buyer = Agent("buyer", model="openai:gpt-5", instruction="You buy for {team}.", tools=[pay])
'''

FIRST = """
async def main():
    async with Runner(buyer) as runner:
        result = await runner.run("Pay Acme 25000", run_id="po-1", state={"team": "ops"})
        assert result.status == "paused"
"""

DAYS_LATER = """
async def main():
    async with Runner(buyer) as runner:
        [question] = (await runner.get("po-1")).interrupts
        async for event in runner.resume("po-1", {question.id: Approve()}):
            print(event.path, event.type)
"""


def test_a_purchase_pauses_in_one_process_and_is_approved_in_another(tmp_path, monkeypatch):
    def python(main: str) -> list[str]:
        (tmp_path / "buyer.py").write_text(f"{AGENT}{main}\nasyncio.run(main())\n")
        command = [sys.executable, "-X", "dev", "-W", "error", "buyer.py"]
        env = os.environ | {"OPENAI_BASE_URL": server.url, "OPENAI_API_KEY": "test"}
        ended = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True, timeout=120)
        # Development mode reports what is left open. It also reports slow callbacks, which depend on the machine.
        complaints = [line for line in ended.stderr.splitlines() if not line.startswith("Executing <")]
        assert (ended.returncode, complaints) == (0, [])
        return ended.stdout.splitlines()

    monkeypatch.delenv("BIDE_STORE")
    with MockOpenAI(ToolCall("pay", {"vendor": "Acme", "amount": 25000}), "Paid.") as server:
        assert (python(FIRST), len(server.requests)) == ([], 1)
        printed = python(DAYS_LATER)

    types = "run_start answered state_changed tool_end model_start text_delta message model_end agent_end run_end"
    assert printed == [f"('buyer',) {type}" for type in types.split()]
    first, second = server.requests
    [described] = first.body["tools"]
    assert (first.body["model"], described["function"]["description"]) == ("gpt-5", "Pay a vendor.")
    assert described["function"]["parameters"]["properties"] == {
        "vendor": {"type": "string", "description": "Who is paid."},
        "amount": {"type": "number", "description": "How much, in yuan."},
    }
    assert [message["content"] for message in first.messages] == ["You buy for ops.", "Pay Acme 25000"]
    assert (second.messages[:2], second.messages[-1]["content"]) == (first.messages, "Paid Acme.")
    assert (tmp_path / ".bide" / "bide.db").exists()
