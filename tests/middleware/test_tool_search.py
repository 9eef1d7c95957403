import json

import pytest

from bide import Agent, Approve, Runner, ToolCall, Toolset, UsageError, tool
from bide.middleware import ToolSearch
from tests.middleware.talk import PAY, crash, fetch, pay
from tests.mock_server import MockServer, Raw
from tests.models.protocols import hello, model_for
from tests.models.rules import accepted
from tests.support import Crash, answer, requests_of, results_seen, scripted


def named(name: str, description: str = "Does a thing."):
    return tool(lambda: name, name=name, description=description)


def search(query: str, **more) -> ToolCall:
    return ToolCall("tool_search", {"query": query, **more})


def offered(agent) -> list[set[str]]:
    return [{each.name for each in request.tools} - {"tool_search"} for request in requests_of(agent)]


POOL = [
    named("get_weather", "The forecast for a city."),
    named("getHTTPStatus"),
    named("weatherman"),
    named("plan-trip", "Depends on the Weather. 天气"),
    *(named(f"send_{letter}") for letter in "gfedcba"),
]


@pytest.mark.parametrize(
    ("call", "matches"),
    [
        (search("WEATHER"), ["get_weather", "weatherman", "plan-trip"]),
        (search("weather trip"), ["plan-trip", "get_weather", "weatherman"]),
        (search("weather +city"), ["get_weather"]),
        (search("t_w city http"), ["getHTTPStatus", "get_weather"]),
        (search("天气"), ["plan-trip"]),
        (search("send"), [f"send_{letter}" for letter in "abcde"]),
        (search("send", max_results=1), ["send_a"]),
        (search("select:send_g, nope,send_a,send_g", max_results=1), ["send_g", "send_a"]),
        (search("nothing"), []),
        (search(" + "), []),
    ],
)
async def test_matches_are_ranked_and_visible_from_the_next_call(call, matches):
    agent = scripted(call, "ok", instruction="Work.", middleware=[ToolSearch(POOL)])
    await Runner(agent, store="memory").run("go")
    assert json.loads(results_seen(agent)[0]) == {"matches": matches}
    assert offered(agent) == [set(), set(matches)]
    assert all(each.name in requests_of(agent)[0].instruction for each in POOL)


async def test_two_searches_in_a_turn_both_last_across_a_crash_a_pause_and_runs(store):
    middleware = [ToolSearch([*POOL, fetch, Toolset(lambda ctx: [pay])])]
    agent = scripted([search("pay"), search("fetch")], crash, PAY, "done", "again", "new", middleware=middleware)
    runner = Runner(agent, store=store)
    with pytest.raises(Crash):
        await runner.run("go", run_id="r", session_id="s")
    await answer(runner, await runner.resume("r"), Approve())
    await runner.run("more", session_id="s")
    assert results_seen(agent)[-1] == "paid"
    await runner.run("another session")
    assert offered(agent) == [set(), *[{"pay", "fetch"}] * 4, set()]


async def test_a_search_that_is_cut_off_goes_on_without_a_question(store):
    crashes = [Crash()]

    def lend(ctx):
        if ctx.call_id and crashes:
            raise crashes.pop()
        return [fetch]

    agent = scripted(search("fetch"), "ok", middleware=[ToolSearch([Toolset(lend)])])
    with pytest.raises(Crash):
        await Runner(agent, store=store).run("go", run_id="r")
    assert (await Runner(agent, store=store).resume("r")).output == "ok" and offered(agent)[-1] == {"fetch"}


async def test_a_tool_that_was_not_found_does_not_run_and_bad_arguments_are_reported():
    agent = scripted([ToolCall("weatherman"), search("send", max_results=-1)], "ok", middleware=[ToolSearch(POOL)])
    await Runner(agent, store="memory").run("go")
    hidden, bad = results_seen(agent)
    assert "did not run" in hidden and "max_results" in bad


async def test_its_toolsets_are_closed_and_a_name_clash_is_refused_at_once():
    class Closing(Toolset):
        async def close(self):
            closed.append(True)

    closed = []
    agent = scripted("ok", tools=[fetch], middleware=[ToolSearch([Closing(lambda ctx: [fetch])])])
    async with Runner(agent, store="memory") as runner:
        with pytest.raises(UsageError, match="two tools named 'fetch'"):
            await runner.run("go")
    assert closed


CALL = {"name": "weatherman"}
FOUND = {
    "type": "tool_search_tool_search_result",
    "tool_references": [{"type": "tool_reference", "tool_name": "weatherman"}],
}
LOADED = {"type": "function", **CALL, "parameters": {}, "strict": False, "defer_loading": True}
ENDED = {"execution": "server", "status": "completed", "call_id": None}
SEARCHES = {
    "anthropic": [
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "tool_search_tool_bm25", "input": {"query": "man"}},
        {"type": "tool_search_tool_result", "tool_use_id": "srvtoolu_1", "content": FOUND},
    ],
    "openai-responses": [
        {"type": "tool_search_call", "id": "ts_1", "arguments": {"paths": ["weatherman"]}, **ENDED},
        {"type": "tool_search_output", "id": "tso_1", "tools": [LOADED], **ENDED},
    ],
}


@pytest.mark.parametrize("protocol", SEARCHES)
async def test_the_providers_own_search_gets_deferred_tools_and_its_findings_back(protocol):
    items = SEARCHES[protocol]
    if protocol == "anthropic":
        content = [*items, {"type": "tool_use", "id": "c1", **CALL, "input": {}}]
        reply = {"type": "message", "content": content, "stop_reason": "tool_use"}
    else:
        reply = {
            "status": "completed",
            "output": [*items, {"type": "function_call", "call_id": "c1", **CALL, "arguments": "{}"}],
        }
    with MockServer(Raw(json.dumps(reply)), hello) as server:
        middleware = [ToolSearch(POOL[2:3], native=True)]
        agent = Agent("agent", model=model_for(protocol, server.origin), tools=[fetch], middleware=middleware)
        async with Runner(agent, store="memory", stream=False) as runner:
            assert (await runner.run("go")).output == "Hello"
    body = accepted(protocol, server.requests[1])
    own, deferred, hosted = body["tools"]
    assert ("defer_loading" in own, deferred["defer_loading"], hosted["type"][:11]) == (False, True, "tool_search")
    assert (body["messages"][1]["content"][:2] if protocol == "anthropic" else body["input"][1:3]) == items


@pytest.mark.parametrize("protocol", ["openai-chat", "gemini"])
async def test_a_protocol_without_a_search_is_sent_every_tool(protocol):
    with MockServer(hello) as server:
        agent = Agent("agent", model=model_for(protocol, server.origin), middleware=[ToolSearch(POOL, native=True)])
        async with Runner(agent, store="memory", stream=False) as runner:
            await runner.run("go")
    sent = json.dumps(accepted(protocol, server.requests[0]))
    assert all(each.name in sent for each in POOL) and "defer" not in sent
