import json
import logging
import traceback

import pytest

from bide import Runner, ToolCall
from bide.mcp import McpUnavailable
from tests.mcp_tools.support import caller, told


async def test_a_command_gets_only_the_keys_that_it_is_given(stdio, opened, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "hush")
    toolset = opened(stdio, env={"SHOP_KEY": "hush"})
    [names] = await told(toolset, ToolCall("environment"))
    assert {"SHOP_KEY", "PATH", "OPENAI_API_KEY"} & set(json.loads(names)) == {"SHOP_KEY", "PATH"}
    assert "hush" not in repr(toolset) + repr(vars(toolset))


async def test_credentials_reach_no_log_error_or_journal(http, opened, tmp_path, caplog):
    caplog.set_level(logging.DEBUG)
    toolset = opened(http, url=f"{http.url}?key=hush-1", headers={"Authorization": "Bearer hush-2"})
    agent = caller(toolset, ToolCall("whoami", {"fail": True}))
    async with Runner(agent, store=f"sqlite:///{tmp_path}/runs.db") as runner:
        result = await runner.run("Go.")
        assert "Bearer *** has expired" in result.messages[-2].text
        await toolset.close()
        http.statuses |= {"server/discover": 401, "initialize": 401}
        with pytest.raises(McpUnavailable, match="HTTP 401") as raised:
            await runner.run("Go.")

    logged = [logging.Formatter().format(record) for record in caplog.records if record.threadName == "MainThread"]
    assert any("?***" in line for line in logged)
    stored = [path.read_bytes().decode("latin-1") for path in tmp_path.glob("runs.db*")]
    assert "hush" not in "".join([repr(toolset), *logged, *stored, *traceback.format_exception(raised.value)])
