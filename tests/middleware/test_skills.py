import re
import sys
from pathlib import Path

import pytest

from bide import Approve, Runner, UsageError, tool
from bide.middleware import Skills
from bide.testing import ScriptedModel
from tests.middleware.calling import call, told
from tests.support import Crash, answer, requests_of, results_seen, scripted

USE = call("skill", skill="tea", task="Two cups.")


@pytest.fixture
def folder(tmp_path: Path) -> Path:
    return tmp_path / "skills"


def save(folder: Path, front: str = "name: tea\ndescription: Brews {tea}.", name: str = "tea", **options) -> Path:
    (folder / name).mkdir(parents=True)
    (folder / name / "SKILL.md").write_text(f"---\n{front}\n---\n\n先烧水。\n---\nPour.\n", **options)
    return folder


def with_fields(folder: Path, fields: str) -> Path:
    return save(folder, f"name: tea\ndescription: Brews.\n{fields}")


@tool(confirm=True)
def boil() -> str:
    return "Boiled."


async def test_the_body_is_seen_only_once_it_is_loaded(folder):
    agent = scripted(USE, call("skill", skill="coffee"), "Done.", middleware=[Skills(save(folder))])
    async with Runner(agent) as runner:
        await runner.run("Go.")
    instruction = requests_of(agent)[0].instruction
    assert instruction.endswith("\n- tea: Brews {tea}.") and "Pour" not in instruction
    assert results_seen(agent) == [
        f"Skill: tea\nFolder: {folder / 'tea'}\n\n先烧水。\n---\nPour.",
        "There is no skill 'coffee'. The skills are: tea.",
    ]


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_is_read_however_it_was_saved(folder, encoding, newline):
    save(folder, "name: 泡茶\ndescription: 用途：泡茶 🍵", "泡茶", encoding=encoding, newline=newline)
    skill = Skills(folder).skills["泡茶"]
    assert (skill.description, skill.body) == ("用途：泡茶 🍵", "先烧水。\n---\nPour.")


@pytest.mark.parametrize(
    ("written", "meant"),
    [
        ("Use when: thirsty", "Use when: thirsty"),
        ("Fixes issue #12 too", "Fixes issue #12 too"),
        ("Use when:\n  thirsty: very", "Use when: thirsty: very"),
        ("\n  On the next: line", "On the next: line"),
        ('"Tea" and more', '"Tea" and more'),
        ('"Quoted: \\"yes\\"" # why', 'Quoted: "yes"'),
        ("[Beta] brews", "[Beta] brews"),
        (">-\n  Folded\n  text", "Folded text"),
        ("|\n  One\n  ---\n  two", "One\n---\ntwo"),
        ("no", "no"),
        ("\xa0Brews\nmodel:\xa0inherit", "Brews"),
        ("Brews\n  # A comment.", "Brews"),
        ("Brews\nargument-hint: [a] [b]\nmetadata:\n  version: 1.0\nmodel: inherit", "Brews"),
    ],
)
def test_a_description_means_what_it_says(folder, written, meant):
    assert Skills(save(folder, f"name: tea # ours\ndescription: {written}")).skills["tea"].description == meant


@pytest.mark.parametrize(
    ("front", "message"),
    [
        *[(f"name: {name}\ndescription: d", "name must be") for name in ["Tea", "-tea", "t--a", "t_a", "", "t" * 65]],
        ("name: coffee\ndescription: d", "its folder is 'tea'"),
        ("name: tea", "no `description:`"),
        ("name: tea\ndescription: d\n# \x1b", "control character U+001B"),
        ("description:\nname: tea", "not 0"),
        ("name: tea\ndescription: " + "d" * 1025, "not 1025"),
        ("name: tea\ndescription：泡茶", "line 3"),
        ("name: tea\ndescription: a\nnot indented", "line 4"),
        ("name: tea\ndescription: a\ndescription: b", "line 4: description must be given once"),
        ("name: tea\ndescription: d\ncontext: spoon", "not 'spoon'"),
        ("name: tea\ndescription: d\ncontext: fork\nagent: cook", "agents=[...]"),
        ("name: tea\ndescription: d\nmodel: openai:gpt-5", "models={'openai:gpt-5'"),
    ],
)
def test_a_faulty_skill_is_refused_by_file_and_cause(folder, front, message):
    with pytest.raises(UsageError, match=rf"tea/SKILL\.md: .*{re.escape(message)}"):
        Skills(save(folder, front))


def test_other_mistakes_are_named(folder, tmp_path, monkeypatch):
    for folders, message in [
        ([save(folder), save(tmp_path / "more")], "also in"),
        ([folder / "tea"], "is one skill"),
        ([folder / "none"], "no folder"),
        ([save(tmp_path / "gbk", encoding="gbk")], "line 6 is not valid UTF-8"),
    ]:
        with pytest.raises(UsageError, match=message):
            Skills(*folders)
    monkeypatch.setitem(sys.modules, "yaml", None)
    with pytest.raises(UsageError, match=r"bide\[yaml\]"):
        Skills(folder)


async def test_resources_come_only_from_their_three_folders(folder):
    (references := save(folder) / "tea/references").mkdir()
    (references / "a.md").write_text("Green.")
    (folder / "private").write_text("private")
    (references / "link").symlink_to(folder / "private")
    (folder / "tea/assets").symlink_to(folder)
    paths = ["references/a.md", "references", "SKILL.md", "references/../SKILL.md", "references/link", "assets/private"]
    calls = [call("load_skill_resource", skill="tea", path=path) for path in [*paths, str(folder / "private")]]
    text, listing, *refusals = await told(Skills(folder), calls)
    assert (text, listing) == ("     1\tGreen.", "a.md") and all("is not under" in each for each in refusals)


@pytest.mark.parametrize("context", ["fork", "fork_with_context"])
async def test_a_fork_pauses_and_its_answer_is_the_result(folder, store, context):
    small = ScriptedModel(USE, call("boil"), "Brewed.")
    skills = Skills(with_fields(folder, f"context: {context}\nmodel: small"), models={"small": small})
    agent = scripted(USE, "Done.", tools=[boil], middleware=[skills])
    async with Runner(agent, store=store) as runner:
        assert (await answer(runner, await runner.run("I like oolong."), Approve())).output == "Done."
    seen = " ".join(message.text for message in small.requests[0].messages)
    assert "Pour." in seen and "Two cups." in seen and ("oolong" in seen) == (context == "fork_with_context")
    assert small.requests[1].messages[-1].text.endswith("Pour.")  # It doesn't fork again.
    assert results_seen(agent) == ["Brewed."]


async def test_a_named_agent_goes_on_after_a_crash(folder, store):
    crashes = [Crash()]

    @tool(idempotent=True)
    async def steep() -> str:
        if crashes:
            raise crashes.pop()
        return "Steeped."

    cook = scripted(call("steep"), "Brewed.", name="cook", tools=[steep])
    agent = scripted(
        USE, "Done.", middleware=[Skills(with_fields(folder, "context: fork\nagent: cook"), agents=[cook])]
    )
    async with Runner(agent, store=store) as runner:
        with pytest.raises(Crash):
            await runner.run("Go.", run_id="r")
    async with Runner(agent, store=store) as runner:
        await runner.resume("r")
    assert results_seen(agent) == ["Brewed."]


async def test_an_inline_skills_model_stays_for_the_rest_of_the_run(folder, store):
    skills = Skills(with_fields(folder, "model: big"), models={"big": ScriptedModel(call("boil"), "From big.")})
    async with Runner(scripted(USE, "Own.", tools=[boil], middleware=[skills]), store=store) as runner:
        result = await answer(runner, await runner.run("Go."), Approve())
        assert (result.output, (await runner.run("Next.", session_id=result.session_id)).output) == (
            "From big.",
            "Own.",
        )
