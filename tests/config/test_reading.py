"""Files as people save them, YAML's surprises, and files that are too big."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

import jsonschema
import pytest
import yaml

from bide import Tool, tool
from bide.config import ConfigError, json_schema, load_agent

ROOT = Path(__file__).parent.parent.parent
CHINESE = "name: 采购助手\nmodel: openai:gpt-5\ninstruction: |\n  请用中文回答：价格。🙂\n  第二行\n"


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, end):
    (path := tmp_path / "代理.yaml").write_bytes(CHINESE.replace("\n", end).encode(encoding))
    agent = load_agent(path)
    assert (agent.name, agent.instruction) == ("采购助手", "请用中文回答：价格。🙂\n第二行\n")


def test_a_legacy_encoding_is_not_guessed(tmp_path):
    (path := tmp_path / "agent.yaml").write_bytes("name: a\ndescription: 采购助手".encode("gbk"))
    with pytest.raises(ConfigError, match=r"agent\.yaml:2: This is not UTF-8"):
        load_agent(path)


@pytest.mark.parametrize("word", ["no", "on", "1.0", "1.10", "007", "2026-01-02", "12:30", "0x1F", "true", ".nan"])
def test_text_stays_as_it_is_written(files, word):
    agent = files.load(f"name: {word}\ndescription: {word}\ngenerate_content_config:\n  stop_sequences:\n  - {word}")
    assert (agent.name, agent.description, list(agent.settings.stop)) == (word, word, [word])
    assert type(agent.name) is str


def test_args_are_read_by_their_parameters_types_or_else_as_in_json(files):
    seen = []

    def maker(version: str, on: bool, sizes: list[float], loose: Any, **rest: Any) -> Tool:
        seen.append((version, on, sizes, loose, rest))
        return tool(lambda: 1, name="made")

    args = "{version: 1.10, on: no, sizes: [1e3], loose: [no, 007, 2, '2', True, ~, 2026-01-02], x: {n: 1.5}}"
    files.load(f"name: a\ntools:\n- name: maker\n  args: {args}", [maker])
    assert seen == [("1.10", False, [1000.0], ["no", "007", 2, "2", True, None, "2026-01-02"], {"x": {"n": 1.5}})]
    assert type(seen[0][0]) is str


def test_anchors_merges_empty_keys_and_a_closing_marker_are_read(files):
    agent = files.load("---\n<<: {name: b, description: &text Hi}\nname: a\ninstruction: *text\ntools:\n---\n")
    assert (agent.name, agent.description, agent.instruction) == ("a", "Hi", "Hi")


BOMB = "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [{f'*a{n - 1}, ' * 9}]\n" for n in range(1, 20))
MISTAKES = [
    ("name: a\ntools: []\ntools: []", "3: tools: This key is on line 2 too."),
    ("name: a\ninstructions: Hi", "2: instructions: There is no such key here. Did you mean 'instruction'?"),
    ("nmae: a", "1: nmae: There is no such key here. Did you mean 'name'?"),
    ("description: a", "1: name: This key is required."),
    ("name: user", "1: name: An agent can't be named 'user'."),
    ("name: a\nmax_iterations: 3", "2: max_iterations: There is no such key here."),
    ("name: a\nmodel: gpt-5", "2: model: 'gpt-5' names no model."),
    ("name: a\ninstruction: {topic}", "2: instruction: Expected text. If it begins with `{`"),
    ("name: a\ntools:\n- name: exit_loop\n  arg: 1", "4: tools[0].arg: There is no such key here."),
    ("name: a\ntools: [exit_loop, exit_loop]", "2: tools: Two tools are named 'exit_loop'."),
    ("name: a\ntools: exit_loop", "2: tools: Expected a list"),
    ("name: a\ntools:\n- exit_lop", "3: tools[0].name: 'exit_lop' is not registered as a tool. Did you mean 'exit_l"),
    ("name: a\nagent_class: Loop_Agent", "2: agent_class: 'Loop_Agent' is not registered as an agent class. Did"),
    ("name: a\nagent_class: JoinNode", "2: agent_class: A JoinNode can only be a node"),
    ("name: a\ngenerate_content_config:\n  topP: 2", "3: generate_content_config.topP: Input should be less"),
    ("name: a\ngenerate_content_config:\n  top_k: 2\n  topK: 3", "4: generate_content_config.topK: This key is there"),
    ("name: a\ngenerate_content_config:\n  presence_penalty: 1", "3: generate_content_config.presence_penalty: Only"),
    ("name: a\nsub_agents:\n- {}", "3: sub_agents[0]: Give one of config_path and code."),
    ("name: a\ninstruction: Note: be brief", "2: This is not valid YAML: mapping values are not allowed"),
    ("name: a\ntools:\n\t- name: x", "Indent with spaces"),
    ("name:\xa0a\nmodel: b", "1: This is not valid YAML: mapping values are not allowed in this context. It has a no-"),
    ("```yaml\nname: a\n```", "Remove the Markdown fence"),
    ("name：a", "Its colon is full-width."),
    ("name: a\ninstruction: {{topic}}", "2: instruction: A key must be text."),
    ("name: a\ninstruction: \x00", "2: YAML doesn't allow the control character U+0000."),
    ("name: a\n---\nname: b", "2: A second document begins here."),
    ("# nothing", "1: The file is empty."),
    ("- name: a", "1: Expected keys with values."),
    ("name: !!python/name:os.getcwd", "1: name: Tags, which begin with `!`, are not read."),
    ("name: &a [*a]", "1: name[0]: This alias names no anchor"),
    (BOMB, "The agent is too large"),
    (f"a: &a {'x' * 500_000}\nb: [{'*a,' * 100}]", "2: b[17]: The agent is too large"),
    ("name: " + "[" * 100_000, "nest"),
    ("a0: &a0 []\n" + "".join(f"a{n}: &a{n} [*a{n - 1}]\n" for n in range(1, 99)), "33: a32[0]: This is nested"),
    ("#" * 1_000_001, "1: The file is over 1,000,000 bytes."),
]


@pytest.mark.parametrize(("text", "problem"), MISTAKES, ids=[problem[:50] for _, problem in MISTAKES])
def test_a_mistake_is_named_with_its_file_line_and_key(files, text, problem):
    message = files.error(text)
    assert message.startswith("agent.yaml:") and problem in message and "\n" not in message


def test_an_error_has_its_place_as_data(files):
    with pytest.raises(ConfigError) as caught:
        files.load("name: a\nsub_agents: [team/b.yaml]", team__b="name: b\ntools:\n- name: 7")
    assert (caught.value.file, caught.value.line, caught.value.key) == (Path("team/b.yaml"), 3, "tools[0].name")


def test_a_path_is_relative_to_the_file_that_has_it(files):
    root = "name: a\nsub_agents:\n- config_path: .\\team\\b.yaml"
    agent = files.load(root, team__b="name: b\nsub_agents: [c.yaml]", team__c="name: c", c="name: wrong")
    assert agent.sub_agents[0].sub_agents[0].name == "c"


@pytest.mark.parametrize(
    ("path", "problem"),
    [
        ("../outside.yaml", "leads out of this file's folder"),
        ("link.yaml", "leads out of this file's folder"),
        ("up/outside.yaml", "leads out of this file's folder"),
        ("{folder}/team/c.yaml", "is absolute"),
        ("C:\\agents\\c.yaml", "is absolute"),
        ("gone.yaml", "There is no file team/gone.yaml"),
        ("pipe.yaml", "There is no file team/pipe.yaml"),
        (".env", "is not a .yaml or .yml file"),
        ("b.yaml", "cycle: team/b.yaml → team/b.yaml"),
    ],
)
def test_a_path_that_cannot_be_followed_is_refused(files, tmp_path, path, problem):
    files.write("", outside="name: c", team__c="name: c")
    Path("team/link.yaml").symlink_to("../outside.yaml")
    Path("team/up").symlink_to("..")
    os.mkfifo("team/pipe.yaml")
    inner = f"name: b\nsub_agents:\n- config_path: {path.format(folder=tmp_path)}"
    message = files.error("name: a\nsub_agents: [team/b.yaml]", team__b=inner)
    assert message.startswith("team/b.yaml:3: sub_agents[0].config_path: ") and problem in message


def test_files_that_multiply_or_nest_without_end_are_refused(files):
    def uses(number: int) -> str:
        return f"tools:\n- {{name: AgentTool, args: {{agent: n{number}.yaml}}}}\n"

    doubling = {f"n{n}": f"name: n{n}\n#{'.' * 400_000}\n{uses(n + 1)}sub_agents: [n{n + 1}.yaml]" for n in range(9)}
    assert "too large" in files.error(f"name: a\n{uses(0)}", **doubling, n9="name: z")
    chain = {f"n{n}": f"name: n{n}\n{uses(n + 1)}" for n in range(40)}
    assert "nested more than 32 deep" in files.error(f"name: a\n{uses(0)}", **chain)


def test_the_shipped_schema_is_current(bide):
    advice = "Write json.dumps(bide.config.json_schema(), indent=2) to src/bide/config/agent.schema.json."
    assert json.loads(bide("schema").out) == json_schema(), advice


@pytest.mark.parametrize(
    ("text", "is_valid"),
    [
        ((ROOT / "examples/refunds/refunds.yaml").read_text(), True),
        ("{name: a, tools: [exit_loop], sub_agents: [b.yaml], generate_content_config: {topP: 1}}", True),
        ("{name: a, agent_class: Mine, size: 3}", True),
        ("{name: a, agent_class: Workflow, edges: [[START, f, {x: g}]]}", True),
        ("{name: a, instructions: x}", False),
        ("{name: a, agent_class: LoopAgent, model: x}", False),
        ("{name: a, tools: [{name: AgentTool, args: {agnet: b.yaml}}]}", False),
    ],
)
def test_the_schema_judges_a_file_by_its_class(text, is_valid):
    assert jsonschema.Draft202012Validator(json_schema()).is_valid(yaml.safe_load(text)) == is_valid


def test_without_pyyaml_the_command_names_the_extra(files):
    files.write("name: a")
    code = "import sys; sys.modules['yaml'] = None; from bide.cli import main; main(['run', 'agent.yaml', 'Hi'])"
    assert "bide[yaml]" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stderr
