"""Slips that would otherwise pass in silence."""

import pytest

from bide import IncompleteReply, Message, Runner, UsageError, tool
from bide.messages import Text, Usage
from tests.support import scripted


async def test_the_tokens_of_a_reply_that_was_cut_off_still_count(store) -> None:
    replies = [Message("assistant", (Text("A"),), reason, Usage(9000, 4000)) for reason in ("length", "stop")]
    runner = Runner(scripted(*replies), store=store)
    with pytest.raises(IncompleteReply):
        await runner.run("go", run_id="r")
    assert (await runner.resume("r")).usage == Usage(18_000, 8000)


def test_a_resume_that_is_never_awaited_is_logged(caplog: pytest.LogCaptureFixture) -> None:
    Runner(scripted(), store="memory").resume("r", {"id": True})
    assert "'r' was never awaited" in caplog.text


async def test_a_misspelt_status_is_no_empty_list() -> None:
    with pytest.raises(UsageError, match="paused"):
        await Runner(scripted(), store="memory").list_runs(status="pause")


@pytest.mark.parametrize("options", [{"settings": {"temperature": 0}}, {"tools": print}, {"instruction": 5}])
def test_an_option_of_the_wrong_type_is_refused(options) -> None:
    with pytest.raises(UsageError):
        scripted(**options)


def test_idempotent_takes_no_text() -> None:
    with pytest.raises(UsageError, match="True or False"):
        tool(lambda: None, name="pay", idempotent="false")
