"""A file imports, starts, reaches and reads only what it is allowed to."""

import importlib
import json
import shlex
import shutil
import sys
from pathlib import Path

import pytest

from bide import Runner, ToolCall
from bide.config import load_agent

EXAMPLE = Path(__file__).parent.parent.parent / "examples" / "refunds"
SERVER = """
import json, os, sys
open("started", "w").close()
for line in sys.stdin:
    request = json.loads(line)
    result = {
        "initialize": {
            "protocolVersion": "2025-06-18", "capabilities": {"tools": {}}, "serverInfo": {"name": "s", "version": "1"}
        },
        "tools/list": {"tools": [{"name": name, "inputSchema": {"type": "object"}} for name in ("whoami", "other")]},
        "tools/call": {"content": [{"type": "text", "text": os.environ["WHO"]}]},
    }.get(request["method"])
    if "id" in request:
        body = {"result": result} if result else {"error": {"code": -32601, "message": "No such method."}}
        print(json.dumps({"jsonrpc": "2.0", "id": request["id"], **body}), flush=True)
"""
COMMAND = shlex.join([sys.executable, "server.py"])
WITH_SERVER = f"""
    name: a
    tools:
    - name: McpToolset
      confirm: true
      args:
        stdio_connection_params:
          server_params:
            command: {json.dumps(sys.executable)}
            args: [server.py]
            env:
              WHO: I am ${{TEST_TOKEN}}
        tool_filter: [whoami]
        tool_name_prefix: my
"""


@pytest.mark.parametrize(
    ("text", "key"),
    [
        ("tools: [{name: harmless.hello}]", "tools[0].name"),
        ("before_agent_callbacks: [{name: harmless.hello}]", "before_agent_callbacks[0].name"),
        ("tools: [{name: LongRunningFunctionTool, args: {func: harmless.hello}}]", "tools[0].args.func"),
        ("sub_agents: [{code: harmless.hello}]", "sub_agents[0].code"),
        ("agent_class: harmless.hello", "agent_class"),
        ("model_code: harmless.hello", "model_code"),
        ("output_schema: harmless.hello", "output_schema"),
        ("middleware: [harmless.hello]", "middleware[0].name"),
        ("edges: [[START, harmless.hello]]\nagent_class: Workflow", "edges[0][1]"),
    ],
)
def test_a_module_that_a_file_names_is_never_imported(files, monkeypatch, tmp_path, text, key):
    Path("harmless.py").write_text("open('imported', 'w').close()\ndef hello(): ...")
    monkeypatch.syspath_prepend(tmp_path)
    message = files.error(f"name: a\n{text}", {"hello": print})
    assert message.startswith(f"agent.yaml:2: {key}: 'harmless.hello' is not registered")
    assert "harmless" not in sys.modules and not Path("imported").exists()


def test_a_module_offers_what_it_defines_but_not_what_it_imports(files, monkeypatch, tmp_path):
    Path("kit_a.py").write_text("import os\nfrom os import getcwd\nKEY = 'k'\ndef one(): ...\ndef _own(): ...")
    Path("kit_b.py").write_text("__all__ = ['one']\ndef one(): 'From b.'\ndef two(): ...")
    monkeypatch.syspath_prepend(tmp_path)
    kits = [importlib.import_module(name) for name in ("kit_a", "kit_b")]
    assert files.load("{name: a, tools: [package.kit_b.one]}", kits).tools["one"].description == "From b."
    assert "Several things" in files.error("{name: a, tools: [one]}", kits)
    for name in "getcwd", "os.getcwd", "kit_a.os.getcwd", "KEY", "_own", "two", "kit_a.one.__globals__":
        assert "is not registered" in files.error(f"{{name: a, tools: [{name}]}}", kits)


async def test_a_models_url_needs_permission(files, server):
    text, origin = f"name: a\nmodel: {server.model_string}", server.origin
    for allow in (), [origin + "1"], [origin.replace("http", "https")]:
        message = files.error(text, allow=allow)
        assert message.startswith("agent.yaml:2: model: ") and message.endswith(f"--allow {origin}")
    server.add("Hello.")
    assert (await Runner(files.load(text, allow=[server.url]), store="memory").run("Hi")).output == "Hello."


@pytest.mark.parametrize("rest", ["@other.invalid/v1#m", "\\@other.invalid/v1#m", ".other.invalid/v1#m", "${X}/v1#m"])
def test_a_url_that_only_begins_like_an_allowed_one_is_refused(files, rest):
    assert "2: model: " in files.error(f"name: a\nmodel: http://good.invalid{rest}", allow=["http://good.invalid"])


def test_an_mcp_url_and_the_variables_in_its_headers_need_permission(files, monkeypatch):
    monkeypatch.setenv("TEST_TOKEN", "hunter2")
    params = "{url: 'https://mcp.invalid/mcp?key=hunter2', headers: {Authorization: 'Bearer ${TEST_TOKEN}'}}"
    text = f"name: a\ntools: [{{name: McpToolset, args: {{streamable_http_connection_params: {params}}}}}]"
    message = files.error(text)
    assert message.endswith("--allow https://mcp.invalid --allow env:TEST_TOKEN") and "hunter2" not in message
    assert files.load(text, allow=["https://mcp.invalid", "env:TEST_TOKEN"]).toolsets
    monkeypatch.delenv("TEST_TOKEN")
    assert "TEST_TOKEN is not set" in files.error(text, allow=["env:TEST_TOKEN"])


def test_variables_are_filled_nowhere_else_and_errors_quote_no_values(files, monkeypatch):
    monkeypatch.setenv("TEST_TOKEN", "hunter2")
    assert files.load("name: a\ninstruction: ${TEST_TOKEN}", allow=["env:TEST_TOKEN"]).instruction == "${TEST_TOKEN}"
    for text in [
        "generate_content_config: {http_options: {headers: {key: hunter2}}}",
        "model: http://me:hunter2@host.invalid/v1#m",
        "instruction: key: hunter2",
        "max_turns: hunter2",
    ]:
        assert "hunter2" not in files.error(f"name: a\n{text}")


def test_a_command_is_allowed_only_word_for_word(files):
    variables = ["env:WHO"]
    for allow in [sys.executable], [COMMAND + " --safe"], []:
        assert f"start `{COMMAND}`" in files.error(WITH_SERVER, allow=allow + variables)
    assert "leads out" in files.error(WITH_SERVER.replace("args: [server.py]", "cwd: ..").replace("${", "{"))


def test_a_run_remembers_its_permissions_and_no_more(files, bide, server, monkeypatch, tmp_path):
    monkeypatch.setenv("BIDE_MODEL", server.model_string)
    monkeypatch.setenv("BIDE_STORE", f"sqlite:///{tmp_path}/runs.db")
    monkeypatch.setenv("TEST_TOKEN", "hunter2")
    Path("server.py").write_text(SERVER)
    files.write(WITH_SERVER)
    refused = bide("run", "agent.yaml", "Hi")
    refused.assert_refused(2, "agent.yaml:8: tools[0].args.stdio_connection_params.server_params.command: ")
    options = shlex.split(refused.err.partition("or pass: ")[2])
    assert options[1::2] == [COMMAND, "env:WHO", "env:TEST_TOKEN"] and not Path("started").exists()

    server.add(ToolCall("my_whoami"), ToolCall("my_whoami"), "Done.")
    assert bide("run", "agent.yaml", "Hi", "--run-id", "r", *options).status == 3
    assert [each["function"]["name"] for each in server.requests[0].body["tools"]] == ["my_whoami"]
    assert "hunter2" not in bide("runs", "--json").out
    (tmp_path / "elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert bide("resume", "r", "--approve").status == 3
    assert server.requests[1].messages[-1]["content"].startswith("I am ")

    (tmp_path / "agent.yaml").write_text((tmp_path / "agent.yaml").read_text().replace("[server.py]", "[server.py, x]"))
    bide("resume", "r", "--approve").assert_refused(2, "server.py x")
    assert bide("resume", "r", "--approve", "--allow", f"{COMMAND} x").out == "Done.\n"


def test_the_example_pauses_and_resumes_with_nothing_more(files, bide, server, monkeypatch, tmp_path):
    monkeypatch.setenv("BIDE_MODEL", server.model_string)
    folder = shutil.copytree(EXAMPLE, tmp_path / "odd ?tools=&名")
    server.add(
        ToolCall("transfer_to_agent", {"agent_name": "refunds"}),
        ToolCall("refund", {"number": 17, "amount": 900}),
        ToolCall("refund", {"number": 17, "amount": 49}),
        lambda request: request.messages[-1]["content"],
    )
    paused = bide("run", f"{folder.name}/agent.yaml", "Refund order 17.", "--tools", f"{folder.name}/tools.py")
    assert "written claim" in server.requests[2].messages[-1]["content"]
    assert bide(*paused.commands()[0]).out == "Refunded 49 for order 17.\n"


def test_tools_files_may_be_the_modules_of_one_package(files, bide):
    Path("kit").mkdir()
    Path("kit/__init__.py").touch()
    Path("kit/steps.py").write_text("calls = []\ndef first(text):\n    calls.append(text)")
    Path("kit/more.py").write_text("from .steps import calls\ndef second(_):\n    return calls[0] + '!'")
    files.write("{name: a, agent_class: Workflow, edges: [[START, kit.steps.first, .more.second]]}")
    for first, second in ("steps", "more"), ("more", "steps"):
        assert (
            bide("run", "agent.yaml", "Hi", "--tools", f"kit/{first}.py", "--tools", f"kit/{second}.py").out == "Hi!\n"
        )


def test_misplaced_options_are_refused(files, bide):
    files.write("name: a")
    Path("broken.py").write_text("1 / 0")
    bide("run", "team.py", "Hi", "--tools", "team.py").assert_refused(2, "go with a YAML target")
    bide("run", "gone.yml", "Hi").assert_refused(2, "There is no file gone.yml.")
    bide("chat", "agent.yaml", "--tools", "gone.py").assert_refused(2, "--tools takes a Python file")
    bide("run", "agent.yaml", "Hi", "--tools", "broken.py").assert_refused(1, "ZeroDivisionError")
    with pytest.raises(ValueError, match="allow is a list"):
        load_agent("agent.yaml", allow="npx")
