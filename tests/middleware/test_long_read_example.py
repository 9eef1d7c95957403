from bide import ToolCall
from tests.test_examples import EXAMPLES, python, server  # noqa: F401


def test_the_inspector_finds_its_tool_is_corrected_and_goes_on_from_a_summary(server):  # noqa: F811
    reads = [ToolCall("read_log", {"day": day}) for day in range(4)]
    server.add(ToolCall("tool_search", {"query": "log"}), *reads, "A valve was replaced.", "All is well.")
    assert python(EXAMPLES / "long_read.py") == ["All is well."]
    assert "attempt 1 of 4" in server.requests[2].messages[-1]["content"]
    _, summary = server.requests[-1].messages
    assert "A valve was replaced." in summary["content"] and "How is the plant?" in summary["content"]
