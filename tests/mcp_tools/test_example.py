from bide import ToolCall
from tests.mock_openai import MockOpenAI
from tests.test_examples import EXAMPLES, python


def test_the_buyer_counts_freely_and_orders_once_approved(monkeypatch):
    with MockOpenAI() as model:
        monkeypatch.setenv("BIDE_MODEL", model.model_string)
        model.add(ToolCall("count", {"item": "tea"}), ToolCall("order", {"item": "tea", "amount": 7}), "Done.")
        [line] = python(EXAMPLES / "mcp_stock.py", typed="y\n")
    assert line == "Run order with {'item': 'tea', 'amount': 7}? [y/N] Done."
    assert [request.messages[-1]["content"] for request in model.requests[1:]] == ["3", "Ordered 7 of tea."]
