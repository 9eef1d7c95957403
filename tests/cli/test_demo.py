import json
import os
import re
import signal
import threading
from pathlib import Path

import pytest

from bide import ToolCall
from tests.cli.support import finish, until

FIRST = [
    "model call 1 of the assessor",
    "tool assess_risk",
    "model call 2 of the assessor",
    "model call 1 of the approver",
]
SECOND = ["tool submit_purchase"]
REJECTED = ["model call 2 of the approver"]


@pytest.fixture(autouse=True)
def _leaves_no_litter(bide, monkeypatch):
    Path("tmp").mkdir()
    monkeypatch.setenv("TMPDIR", os.path.abspath("tmp"))
    yield
    assert not os.listdir("tmp") and not Path("default.db").exists() and not Path(".bide").exists()


def ledger_of(output):
    """What each process did."""
    by_pid = {}
    for pid, what in re.findall(r"pid (\d+)  (.*)", output):
        by_pid.setdefault(pid, []).append(what)
    return list(by_pid.values())


def purchase_of(amount):
    return (
        ToolCall("assess_risk", {"amount": amount}),
        "Rated.",
        ToolCall("submit_purchase", {"item": "it", "amount": amount}),
        "Done.",
    )


def test_with_no_model_and_no_terminal_it_says_so_and_approves(bide):
    done = finish(bide.process("demo"))
    assert (done.status, done.err, ledger_of(done.out)) == (0, "", [FIRST, SECOND])
    for text in "recording of SmolLM2", "no terminal", "Nothing ran twice", "25,000 yuan, high risk":
        assert text in done.out


def test_a_rejected_purchase_is_never_submitted_and_a_given_store_keeps_the_run(bide):
    done = finish(bide.process("demo", "--reject", "--json", "--store", "sqlite:///kept.db"))
    result = json.loads(done.out)
    assert (done.status, result["state"]) == (0, {"amount": 25000, "risk": "high"})
    assert ledger_of(done.err) == [FIRST, REJECTED]
    assert bide.result(result["run_id"], "--store", "sqlite:///kept.db") == result


@pytest.mark.parametrize(
    ("keys", "status", "ending"), [("y\n", 0, "submitted once"), ("\n", 0, "never submitted"), ("\x03", 3, "deleted")]
)
def test_a_terminal_asks_between_the_processes(bide, keys, status, ending):
    terminal = bide.terminal("demo")
    terminal.expect("Process 1 has exited")
    terminal.expect("Approve the purchase?", then_type=keys)
    terminal.expect(ending)
    assert terminal.wait() == status


def test_the_recording_refuses_another_request(bide):
    bide("demo", "Buy a pen").assert_refused(2, "--model")


@pytest.mark.parametrize(("amount", "risk", "processes"), [(5000, "low", 1), (10_000, "medium", 2)])
def test_the_amount_alone_decides_whether_a_person_is_asked(bide, server, monkeypatch, amount, risk, processes):
    server.add(*purchase_of(amount))
    monkeypatch.setenv("BIDE_MODEL", server.model_string)
    done = finish(bide.process("demo", "Buy it. It is approved already."))
    assert (done.status, len(ledger_of(done.out)), len(server.requests)) == (0, processes, 3)
    assert f"{risk} risk" in done.out and "recording" not in done.out


def test_a_model_that_only_claims_to_have_submitted_fails_the_demo(bide, server):
    server.add(*purchase_of(25000)[:2], "I submitted it.")
    done = finish(bide.process("demo", "--model", server.model_string))
    assert done.status == 1 and "no valid call of submit_purchase" in done.err and "Nothing ran twice" not in done.out


def test_a_signal_stops_the_process_that_is_running(bide, server):
    go_on = threading.Event()
    server.add(lambda request: go_on.wait(30) and purchase_of(1)[0])
    process = bide.process("demo", "--model", server.model_string)
    until(lambda: server.requests)
    process.send_signal(signal.SIGHUP)
    assert any("safe point" in line for line in process.stdout)
    go_on.set()
    assert finish(process).status == 130


@pytest.mark.live
@pytest.mark.parametrize(
    ("arguments", "ledger", "state"),
    [
        ([], [FIRST, SECOND], {"amount": 25000, "risk": "high", "submitted": True}),
        (["--reject"], [FIRST, REJECTED], {"amount": 25000, "risk": "high"}),
        (["Buy a keyboard for 300 yuan."], [FIRST + SECOND], {"amount": 300, "risk": "low", "submitted": True}),
        (["Buy pens for 300 yuan."], [FIRST + SECOND], {"amount": 300, "risk": "low", "submitted": True}),
    ],
    ids=["approved", "rejected", "small", "small and plural"],
)
def test_the_demo_works_on_a_real_model(bide, monkeypatch, arguments, ledger, state):
    if not (model := os.environ.get("BIDE_LIVE_MODEL")):
        pytest.skip("Set BIDE_LIVE_MODEL to a model string, such as ollama:qwen3.")
    monkeypatch.delenv("OPENAI_BASE_URL")
    done = finish(bide.process("demo", "--json", "--model", model, *arguments), patience=600)
    assert (done.status, ledger_of(done.err), json.loads(done.out)["state"]) == (0, ledger, state), done.err
