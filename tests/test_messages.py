import pytest

from bide import ToolCall


@pytest.mark.parametrize(("depth", "refused"), [(90, False), (300, True), (100_000, True)])
def test_arguments_that_are_nested_too_deeply_count_as_malformed(depth: int, refused: bool) -> None:
    call = ToolCall.parse("tool", '{"a": ' + "[" * depth + "]" * depth + " " * 200 + "}")
    assert (call.malformed is not None, call.arguments == {}) == (refused, refused)
