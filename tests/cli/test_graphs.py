import json
import shutil
from pathlib import Path

import pytest

from tests.cli.support import finish

TEA = '{"item": "tea", "amount": 5}'


@pytest.fixture(autouse=True)
def graphs(bide):
    shutil.copy(Path(__file__).with_name("graphs.py"), ".")


def test_a_builder_is_compiled_paused_edited_and_shown(bide):
    paused = bide("run", "graphs.py", TEA, "--run-id", "r")
    assert (paused.status, paused.err) == (3, "  ▸ price\n  ▸ pay\n")
    assert f"Paused before pay.\n│   value = {TEA}" in paused.out
    assert bide("resume", "r", "--approve", "--edit", "value.amount=3") == (0, "Paid 3 for tea.\n", "")
    shown = bide("show", "r").out
    assert "│  │  └─ branch to pay\n" in shown and "│     └─ ← Paid 3 for tea.\n" in shown


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        ("amount=3", "Choose from: value, value.item, value.amount."),
        ("value.amout=3", "no 'amout' to edit"),
        ("value.amount=lots", "amount"),
    ],
)
def test_a_mistaken_edit_approves_nothing(bide, edit, message):
    bide("run", "graphs.py", TEA, "--run-id", "r")
    bide("resume", "r", "--approve", "--edit", edit).assert_refused(2, message)
    assert bide.result("r")["status"] == "paused"


def test_a_rejected_run_can_be_closed_or_approved_after_all(bide):
    bide("run", "graphs.py", TEA, "--run-id", "r")
    done = bide("resume", "r", "--reject", "Too dear.")
    assert done.status == 1 and "Too dear." in done.err and "`bide abandon r` closes it" in done.err
    assert bide("resume", "r").status == 3
    assert bide("resume", "r", "--approve").out == "Paid 5 for tea.\n"


def test_a_terminal_edits_a_value_field_by_field(bide):
    terminal = bide.terminal("run", "graphs.py", TEA)
    terminal.expect("Approve?", "edit\n")
    terminal.expect('value.item ["tea"]: ', "007\n")
    terminal.expect("value.amount [5]: ", "\n")
    terminal.expect("Paid 5 for 007.")
    assert terminal.wait() == 0


def test_a_question_is_answered_and_the_node_that_fails_is_named(bide):
    bide("run", "graphs.py:asking", "--run-id", "r")
    done = bide("resume", "r", "--answer", "3")
    assert done.status == 1 and "  ✗ halve\nbide: ValueError: 3 is odd" in done.err


def test_a_message_is_printed_and_edited_as_its_text(bide, server):
    server.default = "Hello."
    assert bide("run", "graphs.py:writer", "hi", "--run-id", "w") == (0, "Hello.\n", "  ▸ prompt\n  ▸ model\n")
    assert bide("show", "w").out.endswith("\n\nHello.\n")
    assert bide("run", "graphs.py:both", '{"stays": "text"}').out == '{"a": "Hello.", "b": "Hello."}\n'
    bide("run", "graphs.py:reviewed", "hi", "--run-id", "r")
    assert bide("resume", "r", "--approve", "--edit", "value=42").out == "42\n"
    assert "│     ├─ asked" in bide("show", "r").out


def test_json_keeps_the_whole_message(bide, server):
    server.default = "Hello."
    done = finish(bide.process("run", "graphs.py:writer", "hi", "--json"))
    assert (json.loads(done.out)["output"]["content"], done.err) == ([{"type": "text", "text": "Hello."}], "")


@pytest.mark.parametrize(("prompt", "value"), [('{"a": 1}', {"a": 1}), ("[]", []), ("1.10", "1.10"), ("[x", "[x")])
def test_a_graph_without_an_input_type_gets_objects_and_lists_parsed(bide, prompt, value):
    assert json.loads(bide("run", "graphs.py:echo", prompt).out) == [value]


def test_a_large_map_takes_few_lines(bide):
    done = bide("run", "graphs.py:batch", "--run-id", "r", stdin=json.dumps(list(range(1100))).encode())
    assert len(json.loads(done.out)) == 1100
    assert done.err.splitlines()[5:] == [
        "  ✗ halve: item 9: ValueError: 9 is odd",
        "  ✗ halve: more items failed",
        "  … halve: item 1,000",
        "  ✓ halve: 1,100 items",
    ]
    shown = bide("show", "r").out
    assert len(shown) < 4000 and "… 1,100 items: 550 done, 550 failed." in shown
    assert bide("show", "r", "--all").out.count("─ item ") == 1100


def test_what_happens_inside_items_is_left_to_show(bide):
    done = bide("run", "graphs.py:nested", "[[2, 4], [6]]", "--run-id", "r")
    assert done == (0, "[[1, 2], [3]]\n", "  ▸ rows\n  ✓ rows: 2 items\n")
    assert bide("show", "r").out.count("halve (map)") == 2


def test_only_the_first_of_many_pauses_are_listed(bide):
    done = bide("run", "graphs.py:gated", json.dumps([2] * 30), "--run-id", "r")
    assert len(done.commands()) == 40 and "And 10 more. For all of them: bide show r --json" in done.out


def test_graph_prints_only_the_flowchart(bide):
    Path("loud.py").write_text("print('Loading')\nfrom graphs import writer as flow")
    done = bide("graph", "loud.py")
    assert (done.status, done.err) == (0, "Loading\n") and done.out.startswith("flowchart TD\n")
    assert json.loads(bide("graph", "loud.py", "--json").out) + "\n" == done.out
    assert '[/"pay"/]' in bide("graph", "team.py").out
    assert not Path(".bide").exists()


def test_a_builder_that_does_not_compile_gets_one_line(bide):
    Path("a.py").write_text("from bide.compose import Chain\nflow = Chain('c')")
    bide("run", "a.py", "Hi").assert_refused(2, "The chain 'c' is empty.")
    bide("graph", "a.py:other").assert_refused(2, "Try a.py:flow.")
