"""A tool that is renamed, copied or changed after it was made keeps its guards."""

import copy
import itertools

from pydantic import BaseModel, Field

from bide import Runner, Tool, ToolCall, tool
from bide.tools import ask_user
from tests.support import answer, results_seen, scripted


class Account(Tool):
    name = "pay"

    def __init__(self, owner: str) -> None:
        self.owner = owner

    async def run(self, amount: int) -> str:
        return f"{self.owner} paid {amount}"


async def call(given: Tool, **arguments) -> list[str] | str:
    agent = scripted(ToolCall(given.name, arguments), "done", tools=[given])
    result = await Runner(agent, store="memory").run("go")
    return results_seen(agent) if result.status == "completed" else result.status


async def test_confirm_may_be_set_after_the_tool_was_made() -> None:
    pay = tool(lambda: "paid", name="pay")
    pay.confirm = True
    assert await call(pay) == "paused"


async def test_a_copy_runs_on_its_own_state_and_a_renamed_tool_on_the_originals() -> None:
    first = Account("first")
    assert await call(first, amount=1) == ["first paid 1"]
    second, renamed = copy.copy(first), tool(first, name="transfer")
    first.owner, second.owner = "changed", "second"
    assert (await call(second, amount=1), await call(renamed, amount=1)) == (["second paid 1"], ["changed paid 1"])


async def test_a_renamed_tool_keeps_its_written_schema() -> None:
    schema = {"type": "object", "properties": {"amount": {"type": "number", "maximum": 100}}}
    [result] = await call(tool(Tool.from_schema("pay", "", schema, lambda amount: "paid"), name="pay2"), amount=101)
    assert "maximum of 100" in result


async def test_an_agent_as_a_tool_can_be_put_under_confirm() -> None:
    helper = scripted("helped", name="helper", description="Helps.")
    assert await call(tool(helper.as_tool(), confirm=True), request="Help.") == "paused"


async def test_an_agent_tools_input_keeps_its_factory_defaults_across_a_pause() -> None:
    numbers = itertools.count()

    class Order(BaseModel):
        item: str
        reference: int = Field(default_factory=lambda: next(numbers))

    replies = ToolCall("ask_user", {"question": "?"}), lambda request: request.messages[0].text
    inner = scripted(*replies, name="inner", description="Orders.", input_type=Order, tools=[ask_user])
    runner = Runner(scripted(ToolCall("inner", {"item": "pen"}), "done", tools=[inner.as_tool()]), store="memory")
    await answer(runner, await runner.run("go"), "yes")
    assert results_seen(runner.root) == ['{"item":"pen","reference":0}']


async def test_a_result_with_binary_data_does_not_show_excluded_fields() -> None:
    class Receipt(BaseModel):
        scan: bytes
        card: str = Field(exclude=True)

    [result] = await call(tool(lambda: Receipt(scan=b"\xff", card="4111"), name="receipt"))
    assert "4111" not in result
