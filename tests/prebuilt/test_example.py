from bide import ToolCall
from tests.teams import transfer
from tests.test_examples import EXAMPLES, python, server  # noqa: F401


def test_the_lead_has_the_stock_checked_and_then_the_order_written(server):  # noqa: F811
    server.add(transfer("analyst"), '{"steps": ["Check kettle."]}', ToolCall("stock", {"product": "kettle"}), "3.")
    server.add(ToolCall("respond", {"response": "Kettles are short."}), transfer("writer"))
    server.add(ToolCall("write_file", {"file_path": "order.md", "content": "10 kettles"}), "Written.", "Ordered.")
    assert python(EXAMPLES / "prebuilt_team.py") == ["Ordered.", "10 kettles"]
    assert "[analyst] said: Kettles are short." in str(server.requests[6].messages)
