import re
from pathlib import Path

import pytest

from bide import Approve, BideError, Runner, tool
from bide.middleware import AgentsMd, Summarize
from bide.testing import ScriptedModel
from tests.middleware.calling import call
from tests.support import Crash, answer, requests_of, scripted


@pytest.fixture(autouse=True)
def _in_a_project(tmp_path: Path, monkeypatch: pytest.MonkeyPatch) -> None:
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")


def save(files: dict[str, str]) -> None:
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, encoding="utf-8-sig", newline="\r\n")


async def loaded(middleware: AgentsMd) -> list[str]:
    agent = scripted("Done.", middleware=[middleware])
    async with Runner(agent) as runner:
        await runner.run("Go.")
    return re.findall('<file path="(.*)">', requests_of(agent)[0].messages[0].text)


async def test_the_files_are_read_once_a_run_and_stay_out_of_the_session(store):
    crashes = [Crash()]

    @tool(confirm=True, idempotent=True)
    async def change() -> str:
        save({"AGENTS.md": "New."})
        if crashes:
            raise crashes.pop()
        return "Changed."

    save({"AGENTS.md": "规则\n{two}\n"})
    agent = scripted(
        call("change"), "Done.", "Again.", instruction="Hi.", tools=[change], middleware=[AgentsMd(header="")]
    )
    async with Runner(agent, store=store) as runner:
        with pytest.raises(Crash):
            await answer(runner, await runner.run("Go.", run_id="r"), Approve())
        result = await runner.resume("r")
        await runner.run("Next.", session_id=result.session_id)
    first, second, third = [[message.text for message in request.messages] for request in requests_of(agent)]
    assert first == second[:3] == ["Hi.", '<file path="AGENTS.md">\n规则\n{two}\n</file>', "Go."]
    assert "New." in third[1] and "规则" not in str([second[3:], third, result.messages, result.state])


@pytest.mark.parametrize("order", [1, -1])
async def test_the_files_are_there_after_a_summary_in_either_order(order):
    save({"AGENTS.md": "Use tabs."})
    summarizer = ScriptedModel("They said hello.")
    agent = scripted("Hello.", "Done.", middleware=[AgentsMd(), Summarize(summarizer, max_messages=2)][::order])
    async with Runner(agent) as runner:
        await runner.run("Go.", session_id=(await runner.run("Hi.")).session_id)
    files, summary, latest = requests_of(agent)[-1].messages
    assert files.role == "user" and "Use tabs." in files.text and "They said hello." in summary.text
    assert latest.text == "Go." and "Use tabs." not in str(summarizer.requests)


async def test_imports_are_relative_and_each_comes_once(caplog):
    save(
        {
            "AGENTS.md": "See @docs/a.md, (@docs\\b.md) and @none.md. 参见@docs/规则.md里的说明。",
            "docs/a.md": "@b.md @../AGENTS.md @./NOTES",
            **dict.fromkeys(["docs/b.md", "docs/规则.md", "docs/NOTES"], "Text."),
        }
    )
    assert await loaded(AgentsMd()) == ["AGENTS.md", "docs/a.md", "docs/b.md", "docs/NOTES", "docs/规则.md"]
    cycle, missing = caplog.messages
    assert "cycle" in cycle and "none.md is skipped" in missing


async def test_mentions_addresses_and_code_are_no_imports(caplog):
    text = "@ann @ann.lee ann@a.md @types/node `@a.md`\n```py\n@a.md\n```\n@b.md"
    save({"AGENTS.md": text, "a.md": "A", "b.md": "B", "ann": "Ann"})
    assert await loaded(AgentsMd()) == ["AGENTS.md", "b.md"] and not caplog.messages


async def test_depth_and_size_are_limited(caplog):
    save({f"{number}.md": f"@{number + 1}.md" for number in range(8)} | {"big.md": "x" * 99})
    assert await loaded(AgentsMd("0.md")) == [f"{number}.md" for number in range(6)]
    assert await loaded(AgentsMd("big.md", "0.md", max_bytes=20)) == ["0.md", "1.md"]
    assert ["deep" in caplog.messages[0], *("max_bytes" in each for each in caplog.messages[1:])] == [True] * 3


async def test_imports_stay_in_the_root_and_away_from_secrets(caplog):
    save({"AGENTS.md": "@../up.md @link.md @.env", "../up.md": "Up.", ".env": "KEY=1"})
    Path("link.md").symlink_to("../up.md")
    assert await loaded(AgentsMd()) == ["AGENTS.md"] and len(caplog.messages) == 3
    assert await loaded(AgentsMd(root="..")) == ["AGENTS.md", "../up.md"]


async def test_a_missing_file_adds_nothing():
    agent = scripted("Done.", middleware=[AgentsMd()])
    async with Runner(agent) as runner:
        await runner.run("Go.")
    assert [message.text for message in requests_of(agent)[0].messages] == ["Go."]


async def test_an_unreadable_file_fails_the_run_until_it_is_mended():
    Path("AGENTS.md").write_bytes("规则".encode("gbk"))
    async with Runner(scripted("Done.", middleware=[AgentsMd()])) as runner:
        with pytest.raises(BideError, match=r"AGENTS\.md: line 1 is not valid UTF-8"):
            await runner.run("Go.", run_id="r")
        save({"AGENTS.md": "规则"})
        assert (await runner.resume("r")).output == "Done."


@pytest.mark.parametrize(("target", "expected"), [("CLAUDE.md", ["AGENTS.md"]), ("../up.md", []), (".env", [])])
async def test_a_listed_file_that_is_a_link_has_the_limits_of_an_import(target, expected):
    save({target: "Text."})
    Path("AGENTS.md").symlink_to(target)
    assert await loaded(AgentsMd()) == expected
    assert await loaded(AgentsMd(root="..")) == ([] if target == ".env" else ["AGENTS.md"])
