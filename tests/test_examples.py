"""Each example runs in a process of its own, against a mock server."""

import json
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

import pytest

from bide import ToolCall
from tests.mock_openai import PATIENCE, MockOpenAI, Raw, Request
from tests.mock_server import MockServer, event

EXAMPLES = Path(__file__).parent.parent / "examples"
NAMES = sorted(path.name for path in EXAMPLES.glob("*.py"))
HARMLESS = {"reasoning": "A shop sign.", "is_harmful": False, "risk_level": "none", "tags": []}


@pytest.fixture
def server(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> Iterator[MockOpenAI]:
    with MockOpenAI() as mock:
        monkeypatch.setenv("BIDE_MODEL", mock.model_string)
        monkeypatch.chdir(tmp_path)
        yield mock


def python(*arguments: str | Path, typed: str = "") -> list[str]:
    command = [sys.executable, "-W", "error", *arguments]
    done = subprocess.run(command, input=typed, capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout.splitlines()


def instruction(request: Request) -> str:
    return request.messages[0]["content"]


def test_the_reporter_gets_the_analysts_figures_and_findings(server):
    server.add(ToolCall("load_sales"), "Q3 dipped.", "A good year.")
    assert python(EXAMPLES / "shared_state.py") == ["A good year."]
    assert instruction(server.requests[2]).endswith('{"Q1":120,"Q2":135,"Q3":90,"Q4":180}\nFindings: Q3 dipped.')


@pytest.mark.parametrize(
    ("typed", "told", "verdict"), [("y", "Deleted", "The file is gone."), ("", "Keep it.", "The file is still there.")]
)
def test_the_file_is_deleted_only_if_approved(server, typed, told, verdict):
    server.add(lambda request: ToolCall("delete_file", {"path": request.messages[1]["content"].split(" ", 1)[1]}), "OK")
    question, last = python(EXAMPLES / "confirm_delete.py", typed=typed + "\n")
    assert "delete_file" in question and "old.log" in question
    assert told in server.requests[1].messages[-1]["content"]
    assert last == verdict


def test_the_coder_follows_the_project_and_edits_only_if_approved(server, tmp_path):
    (tmp_path / "AGENTS.md").write_text("Use tabs.")
    (skill := tmp_path / ".agents/skills/tidy").mkdir(parents=True)
    (skill / "SKILL.md").write_text("---\nname: tidy\ndescription: Tidies up.\n---\n")
    edit = ToolCall("edit_file", {"file_path": "AGENTS.md", "old_string": "tabs", "new_string": "spaces"})
    server.add(edit, ToolCall("execute", {"command": "rm AGENTS.md"}), "Done.")
    assert python(EXAMPLES / "coding_agent.py", typed="y\nn\n")[-1].endswith("Done.")
    assert "Tidies up." in instruction(server.requests[0]) and "Use tabs." in str(server.requests[2].messages[1])
    assert (tmp_path / "AGENTS.md").read_text() == "Use spaces."


def test_the_recommender_asks_back_and_uses_the_answer(server):
    server.add(
        ToolCall("ask_user", {"question": "Which genre?"}),
        lambda request: ToolCall("find_books", {"genre": request.messages[-1]["content"]}),
        lambda request: request.messages[-1]["content"].split('"')[1],
    )
    assert python(EXAMPLES / "ask_back.py", typed="mystery\n") == ["Which genre? The Moonstone"]


def test_the_writer_revises_until_the_critic_leaves_the_loop(server):
    server.add("Bikes.", "Too short.", "Ride on, and on.", ToolCall("exit_loop"))
    assert python(EXAMPLES / "revise_loop.py") == ["Ride on, and on."]
    assert "Too short." in server.requests[2].messages[-1]["content"]
    assert instruction(server.requests[3]).endswith("Ride on, and on.")


def test_the_evidence_is_gathered_at_once_and_then_reported(server):
    both = threading.Barrier(2, timeout=PATIENCE)

    def argue(request: Request) -> str:
        both.wait()
        return "More sales." if "in favour" in instruction(request) else "Tired staff."

    server.add(argue, argue, "Try it for a month.")
    assert python(EXAMPLES / "parallel_evidence.py") == ["Try it for a month."]
    assert instruction(server.requests[2]).endswith("In favour: More sales.\nAgainst: Tired staff.")


def test_the_specialist_takes_over_and_gets_the_next_message(server):
    server.add(
        ToolCall("transfer_to_agent", {"agent_name": "billing"}),
        ToolCall("find_invoice", {"number": 17}),
        "It is 49.",
        "On 1 March.",
    )
    assert python(EXAMPLES / "triage.py")[1::2] == ["billing: It is 49.", "billing: On 1 March."]
    assert '"due":"1 March"' in server.requests[3].messages[-3]["content"]


def test_the_word_filter_keeps_the_name_out_of_the_stream_and_the_tokens_are_counted(server):
    server.add("It is called bluebird for now.")
    said, tokens = python(EXAMPLES / "own_middleware.py")
    assert said == "It is called *** for now." and int(tokens.removesuffix(" tokens")) > 0


def test_the_custom_agent_needs_no_model_and_outlives_a_source_that_is_down():
    assert python(EXAMPLES / "custom_agent.py") == ["kettle at south: 18", "kettle at north: 21"]


def test_ctrl_c_stops_at_a_safe_point_and_the_printed_command_goes_on(server):
    command = [sys.executable, EXAMPLES / "stop_and_resume.py"]
    asked, stopping = threading.Event(), threading.Event()

    def second_month(request: Request) -> ToolCall:
        asked.set()
        stopping.wait(PATIENCE)
        return ToolCall("archive", {"month": "February"})

    server.add(ToolCall("archive", {"month": "January"}), second_month, "All archived.")
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert asked.wait(PATIENCE)
        process.send_signal(signal.SIGINT)
        assert [process.stdout.readline() for _ in range(2)] == ["Archiving January...\n", "Stopping...\n"]
        stopping.set()
        [advice] = process.stdout.read().splitlines()

    script, run_id = advice.removeprefix("Go on with: python ").rsplit(" ", 1)
    assert python(script, run_id) == ["Archiving February...", "All archived."]
    assert len(server.requests) == 3


def test_an_image_is_read_and_judged_on_gemini_and_one_that_it_blocks_never_passes_as_harmless(server, monkeypatch):
    def says(text: str) -> Raw:
        return Raw(event({"candidates": [{"content": {"parts": [{"text": text}]}, "finishReason": "STOP"}]}))

    Path("sign.png").write_bytes(b"\x89PNG\r\n\x1a\n")
    blocked = Raw(event({"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}))
    with MockServer(says("OPEN"), says(json.dumps(HARMLESS)), blocked) as gemini:
        monkeypatch.setenv("BIDE_MODEL", "gemini:gemini-2.5-flash")
        monkeypatch.setenv("GOOGLE_GEMINI_BASE_URL", gemini.origin)
        verdicts = [json.loads(python(EXAMPLES / "moderate_image.py", "sign.png")[0]) for _ in range(2)]

    assert (verdicts[0], verdicts[1]["is_harmful"]) == (HARMLESS, True)
    judged = gemini.requests[1].body
    assert "iVBORw0KGgo=" in str(judged["contents"]) and "[ocr] said: OPEN" in str(judged["contents"])
    assert [setting["threshold"] for setting in judged["safetySettings"]] == ["BLOCK_NONE"] * 4
    assert set(judged["generationConfig"]["responseJsonSchema"]["properties"]) == set(HARMLESS)


def test_the_prompt_is_filled_and_the_reply_printed(server):
    server.add("A log that is written first.")
    assert python(EXAMPLES / "prompt_to_model.py") == ["A log that is written first."]
    assert "what is a write-ahead log?" in instruction(server.requests[0])


def test_each_message_takes_its_own_branch_and_is_signed(server):
    server.add("No.", "Two minutes.", "Yes.")
    calm, angry = python(EXAMPLES / "branching_chain.py")
    assert calm == "Two minutes. (The Tea Shop)" and angry.endswith("call you today. (The Tea Shop)")
    assert server.requests[1].messages[-1]["content"] == "How long should green tea steep?"


def test_the_workflow_maps_an_orders_fields(server):
    server.add("Thanks!")
    assert python(EXAMPLES / "mapped_workflow.py") == ["{'due': 13.5, 'note': 'Thanks!'}"]
    assert "thank Mei for buying oolong tea" in instruction(server.requests[0])


def test_a_killed_batch_goes_on_with_the_same_command_and_skips_what_it_cannot_read(server):
    for name in "abc":
        Path(name).write_text(f"Text {name}.", encoding="utf-8-sig")
    arguments = EXAMPLES / "batch_summaries.py", "a", "missing", "b", "c"
    asked, killed = threading.Event(), threading.Event()

    def summary(request: Request) -> str:
        if instruction(request).startswith("Sum up"):
            asked.set()
            killed.wait(PATIENCE)
        return instruction(request).split("\n\n")[1].replace("Text", "About")

    server.default = summary
    with subprocess.Popen([sys.executable, *arguments], stdout=subprocess.DEVNULL) as process:
        assert asked.wait(PATIENCE)
        process.kill()
        killed.set()

    for _ in range(2):
        lines = python(*arguments)
        assert lines[0].startswith("Skipped") and "FileNotFoundError" in lines[0]
        assert "100%" in lines[-4] and lines[-3:] == ["About a.", "About b.", "About c."]
        assert len(server.requests) == 5


@pytest.mark.parametrize("name", NAMES)
def test_the_command_line_runs_each_examples_agent(server, name):
    server.default = json.dumps(HARMLESS) if name == "moderate_image.py" else "Fine."
    Path("tea").write_text("Green.")
    order = '{"customer": "Mei", "product": "tea", "count": 2}'
    prompt = {"mapped_workflow.py": order, "batch_summaries.py": '["tea"]'}.get(name, "tea")
    [line] = python("-c", "from bide.cli import main; main()", "run", EXAMPLES / name, prompt, "--json")
    result = json.loads(line)
    quotes = [{"shop": "south", "product": "tea", "price": 18}, {"shop": "north", "product": "tea", "price": 21}]
    expected = {
        "custom_agent.py": quotes,
        "moderate_image.py": HARMLESS,
        "branching_chain.py": "Fine. (The Tea Shop)",
        "mapped_workflow.py": {"due": 9, "note": "Fine."},
    }.get(name, "Fine.")
    is_message = name in ("prompt_to_model.py", "batch_summaries.py")
    output = result["output"]["content"][0]["text"] if is_message else result["output"]
    assert (result["status"], output) == ("completed", expected)


def test_an_example_says_which_variable_names_its_model():
    done = subprocess.run([sys.executable, EXAMPLES / "triage.py"], capture_output=True, text=True, timeout=PATIENCE)
    assert (done.returncode, done.stderr) == (1, "Set BIDE_MODEL to a model, such as openai:gpt-5.\n")


def test_the_readme_lists_every_example():
    assert [name for name in NAMES if f"]({name})" not in (EXAMPLES / "README.md").read_text()] == []
