import threading

import pytest

from bide import ToolCall
from tests.cli.support import PAY, until
from tests.mock_openai import DONE, Raw, chunk

STREAM = {"Content-Type": "text/event-stream"}


def test_a_spinner_shows_until_text_streams_and_no_split_escape_takes_effect(bide, server):
    first, second = threading.Event(), threading.Event()
    pieces = [first, chunk(content="Early [re\x1b"), second, chunk(content="]0;d]late\x07"), chunk("stop"), DONE]
    server.add(Raw(pieces, headers=STREAM))
    terminal = bide.terminal("run", "team.py", "Hi")
    terminal.expect("working")
    first.set()
    terminal.expect("buyer: Early")
    second.set()
    assert terminal.wait() == 0
    assert terminal.text.endswith("buyer: Early [re\\u001b]0;d]late\\u0007\n") and terminal.text.count("Early") == 1


def test_a_retry_marks_the_partial_text_as_void(bide, server):
    server.add(Raw([chunk(content="Half")], headers=STREAM, then="cut"), "Whole.")
    terminal = bide.terminal("run", "team.py", "Hi")
    terminal.expect("buyer: Half\n  ! The text above is void.")
    terminal.expect("buyer: Whole.\n")
    assert terminal.wait() == 0


def test_parallel_replies_are_not_interleaved(bide, server, tmp_path):
    (tmp_path / "both.py").write_text(
        "from bide import *\nagent = ParallelAgent('both', [Agent(name, model='openai:mock') for name in 'ab'])"
    )
    go_on = threading.Event()
    slow = Raw([chunk(content="One"), go_on, chunk(content=" two."), chunk("stop"), DONE], headers=STREAM)
    shown = threading.Event()
    server.add(slow, lambda request: shown.wait(30) and "Three four.")
    terminal = bide.terminal("run", "both.py", "Hi", "--run-id", "r")
    terminal.expect(": One")
    shown.set()
    until(lambda: "Three four." in bide("show", "r").out)
    go_on.set()
    terminal.expect(" two.\n")
    terminal.expect(": Three four.\n")
    assert terminal.wait() == 0 and ": One two.\n" in terminal.text


def test_an_approval_is_shown_in_full_and_ignores_keys_typed_before_it(bide, server):
    go_on, memo = threading.Event(), "x" * 3000 + "end"
    call = ToolCall("pay", {"vendor": "Ac\u200bme\n  amount = 1", "amount": 9, "memo": memo})
    server.add(lambda request: go_on.wait(30) and call, "Done.")
    terminal = bide.terminal("run", "team.py", "Pay")
    terminal.expect("working", then_type="y\ny")
    terminal.expect("y\n")
    go_on.set()
    terminal.expect(f'│   vendor = "Ac\\u200bme\\n  amount = 1"\n│   amount = 9.0\n│   memo = "{memo}"\n')
    terminal.expect("Approve?", then_type="\n")
    assert terminal.wait() == 0 and not bide.effects()


def test_each_pause_is_asked_in_turn(bide, server):
    replies = ["y", "YES", "true", "confirm", "n", "yes, but later"]
    calls = [ToolCall("pay", {"vendor": f"v{index}", "amount": 1}) for index in range(len(replies))]
    server.add([*calls, PAY, ToolCall("ask_user", {"question": "Which floor?"})], "Done.")
    terminal = bide.terminal("run", "team.py", "Pay")
    for reply in replies:
        terminal.expect("Approve?", then_type=f"{reply}\n")
    terminal.expect("Approve?", then_type="edit\n")
    terminal.expect("vendor [", then_type="\nlots\n\n")
    terminal.expect("doesn't fit")
    terminal.expect("Approve?", then_type="edit\n")
    terminal.expect("vendor [", then_type="\n40\n12\n")
    terminal.expect("Answer:", then_type="7\n")
    assert terminal.wait() == 0
    assert bide.effects() == ["v0 1 none", "v1 1 none", "v2 1 none", "v3 1 none", "Acme 40 12"]
    results = [message["content"] for message in server.requests[-1].messages[-4:]]
    assert results[0].endswith("did not run.") and results[1].endswith("yes, but later") and results[3] == "7"


@pytest.mark.parametrize("key", ["\x03", "\x04"])
def test_leaving_the_question_keeps_the_run_paused(bide, server, key):
    server.add(PAY)
    terminal = bide.terminal("run", "team.py", "Pay", "--run-id", "r")
    terminal.expect("Approve?", then_type=key)
    assert terminal.wait() == 3
    [interrupt] = bide.result("r")["interrupts"]
    assert f"bide resume r --id {interrupt['id']} --approve" in terminal.text and "Traceback" not in terminal.text


def test_chat_keeps_its_session_and_ctrl_c_leaves_a_run_that_a_terminal_can_settle(bide, server):
    server.add("Hello.", ToolCall("hang"), "Settled.")
    terminal = bide.terminal("chat", "team.py", "--session", "s")
    terminal.expect("> ", then_type="hi\n")
    terminal.expect("Hello.")
    terminal.expect("> ", then_type="wait\n")
    until(bide.effects)
    terminal.type("\x03")
    terminal.expect("safe point", then_type="\x03")
    assert terminal.wait() == 130
    terminal = bide.terminal("resume", terminal.text.split()[-1])
    terminal.expect("Did it take effect?", then_type="yes\n")
    terminal.expect("Its result:", then_type="It did.\n")
    assert terminal.wait() == 0
    assert [message["content"] for message in server.requests[-1].messages][:3] == ["hi", "Hello.", "wait"]
    assert server.requests[-1].messages[-1]["content"] == "It did."
