import asyncio
from itertools import count

import pytest

from bide import (
    Agent,
    Approve,
    ContextOverflow,
    Image,
    LoopAgent,
    Message,
    Middleware,
    ModelError,
    Runner,
    SequentialAgent,
    ToolCall,
)
from bide.compose import Chain, Map
from bide.messages import Text, Usage
from bide.middleware import PINNED, AgentsMd, Reduce, StateBackend, Summarize, Trim, estimate_tokens
from bide.models import Failover
from bide.testing import ScriptedModel
from tests.middleware.talk import FETCH, PAY, Responder, crash, fetch, pay, rounds, texts
from tests.support import Crash, answer, custom, events_of, requests_of, scripted


def writer() -> Responder:
    numbers = count(1)
    return Responder(lambda request: f"SUMMARY {next(numbers)}")


def reporting(tokens: int, *content) -> Message:
    return Message("assistant", content, usage=Usage(tokens - 10, 10))


@pytest.mark.parametrize(("reported", "fires"), [(159_900, False), (159_901, True)])
async def test_it_fires_above_the_last_usage_plus_four_characters_a_token(reported, fires):
    model = writer()
    agent = scripted(
        reporting(reported, FETCH), "ok", instruction="Work.", tools=[fetch], middleware=[Summarize(model)]
    )
    await Runner(agent, store="memory").run("Find the page")
    system, *rest = requests_of(agent)[-1].messages
    assert (system.text, len(model.requests), len(rest)) == ("Work.", fires, 1 if fires else 3)
    if fires:
        assert rest[0].role == "user" and "SUMMARY 1" in rest[0].text and rest[0].text.endswith("Find the page")
        assert "Calls fetch with {}" in model.requests[0].messages[1].text


@pytest.mark.parametrize("limit", range(1, len(rounds()) + 1))
async def test_every_cut_leaves_a_valid_history(limit):
    summarize = Summarize(writer(), max_messages=limit)
    replies = [[FETCH] * width for width in (2, 3, 1, 3, 2)]
    agent = scripted(*replies, "ok", instruction="Work.", tools=[fetch], middleware=[summarize])
    await Runner(agent, store="memory").run([Message.system("Rule"), Message.user("go")])
    for request in requests_of(agent):
        assert texts(request)[:2] == ["Work.", "Rule"] and request.messages[2].role == "user"
        assert len(request.messages) <= max(limit + 1, 3)


async def test_a_custom_counter_may_be_async_and_the_agents_own_model_is_the_default():
    async def words(request):
        return sum(len(each.text.split()) for each in request.messages)

    agent = scripted("a b c", "SUMMARY", "ok", middleware=[Summarize(max_tokens=4, counter=words)])
    runner, picture = Runner(agent, store="memory"), Image.from_url("https://pictures.test/a.png")
    await runner.run("one", session_id="s")
    await runner.run(Message.user("two", picture), session_id="s")
    summary, question = requests_of(agent)[-1].messages
    assert "SUMMARY" in summary.text and question == Message.user("two", picture)


async def test_a_summary_lasts_across_a_crash_a_failure_a_pause_and_later_runs(store):
    model = writer()
    replies = FETCH, FETCH, FETCH, crash, ModelError("down"), PAY, "done", "again"
    agent = scripted(*replies, tools=[fetch, pay], middleware=[Summarize(model, max_messages=6)])
    runner = Runner(agent, store=store)
    with pytest.raises(Crash):
        await runner.run("go", run_id="r", session_id="s")
    with pytest.raises(ModelError):
        await runner.resume("r")
    await answer(runner, await runner.resume("r"), Approve())
    await Runner(agent, store=store).run("more", session_id="s")
    assert len(model.requests) == 1
    assert [len(each.messages) for each in requests_of(agent)] == [1, 3, 5, 1, 1, 1, 3, 5]
    assert len((await runner.get_session("s")).messages) == 12


@pytest.mark.parametrize("failure", [" \n", ModelError("down"), crash])
async def test_an_empty_or_failed_summary_fails_the_run_and_a_resume_asks_again(store, failure):
    model = ScriptedModel(failure, "SUMMARY")
    agent = scripted(FETCH, "ok", tools=[fetch], middleware=[Summarize(model, max_messages=2)])
    runner = Runner(agent, store=store)
    with pytest.raises((ModelError, Crash)):
        await runner.run("go", run_id="r")
    assert (await runner.resume("r")).output == "ok"
    assert texts(model.requests[0]) == texts(model.requests[1]) and "SUMMARY" in texts(requests_of(agent)[-1])[0]


async def test_failover_comes_from_the_model_and_progress_is_optional():
    summarize = Summarize(Failover(ScriptedModel(ModelError("down")), writer()), max_messages=2, progress=True)
    agent = scripted(FETCH, "ok", tools=[fetch], middleware=[summarize])
    events = await events_of(Runner(agent, store="memory").run("go"))
    assert [each.data for each in events if each.type == "custom"] == [
        {"summarize": "started", "messages": 3},
        {"summarize": "finished", "messages": 3, "summary": "SUMMARY 1"},
    ]


@pytest.mark.parametrize("way", ["tool", "map", "gather", "node", "no history"])
async def test_conversations_of_one_agent_never_share_a_summary(way):
    """They differ only in what their tools return, and each goes on for two turns after its summary."""
    numbers, outputs = count(), []

    async def draw() -> str:
        """Draw a number."""
        await asyncio.sleep(0)
        return f"<{next(numbers)}>"

    def work(request):
        if "SUMMARY" not in texts(request)[0]:
            return ToolCall("draw", id="call_0")
        if len(request.messages) < 5:
            return ToolCall("fetch", {"size": 1})
        outputs.append(texts(request)[0].split("SUMMARY ")[1][:3])
        return "done"

    model = Responder(lambda request: "SUMMARY <" + texts(request)[1].split("<")[2][:2])
    summarize = Summarize(model, max_tokens=1, counter=lambda request: 2 * texts(request)[-1].startswith("<"))
    options = {"description": "Works", "tools": [draw, fetch], "include_history": way != "no history"}
    worker = Agent("worker", model=Responder(work), middleware=[summarize], **options)

    async def mapped(ctx, input):
        await ctx.map(lambda ctx, _: ctx.run(worker, "job"), range(3))

    async def gathered(ctx, input):
        await asyncio.gather(*[ctx.run(worker, "job") for _ in range(3)])

    async def in_turn(ctx, input):
        for _ in range(3):
            await ctx.run(worker, "job")

    root = {
        "tool": scripted([ToolCall("worker", {"request": "job"})] * 3, "ok", tools=[worker.as_tool()]),
        "map": custom(mapped),
        "gather": custom(gathered),
        "node": Chain("chain").append(lambda _: ["job"] * 3).append(Map(worker)).compile(),
        "no history": custom(in_turn),
    }[way]
    await Runner(root, store="memory").run("job")
    assert sorted(outputs) == ["<0>", "<1>", "<2>"] and len(model.requests) == 3


async def test_a_summary_is_dropped_when_its_part_of_the_history_has_moved():
    model = writer()
    agent = scripted("a", "b", "c", middleware=[Summarize(model, max_messages=2)])
    runner = Runner(agent, store="memory")
    await runner.run("1", session_id="s")
    state = (await runner.run("2", session_id="s")).state
    other = [Message.user("other"), Message.assistant("talk"), Message.user("here")]
    await runner.run(other, state=state)
    assert "SUMMARY 1" not in str([texts(requests_of(agent)[-1]), texts(model.requests[-1])])


async def test_an_agent_in_a_loop_keeps_its_summary_and_quotes_no_other_agent():
    model = writer()
    agent = scripted(*"abcde", middleware=[Summarize(model, max_messages=6)])
    loop = LoopAgent("loop", [agent, scripted(*["critique"] * 5, name="critic")], max_iterations=5)
    await Runner(SequentialAgent("all", [loop]), store="memory").run("Write")
    assert len(model.requests) == 1 and texts(requests_of(agent)[-1])[0].endswith("word:\n\nWrite")


async def test_the_latest_user_messages_and_skills_are_carried_over_within_their_limits():
    async def skill(skill: str) -> str:
        """Load a skill."""
        return skill * 30_000

    loads = [ToolCall("skill", {"skill": name}) for name in "①②③④⑤⑥②"]
    agent = scripted(*loads, "ok", tools=[skill], middleware=[Summarize(writer(), max_messages=1)])
    await Runner(agent, store="memory").run([Message.user(each * 50_000) for each in "ⒶⒷⒸⒹ"])
    [summary] = texts(requests_of(agent)[-1])
    assert [round(summary.count(each), -3) for each in "①②③④⑤⑥"] == [0, *[20_000] * 5]
    assert [round(summary.count(each), -3) for each in "ⒶⒷⒸⒹ"] == [0, 20_000, 50_000, 50_000]


async def test_an_overflow_is_summarized_and_a_small_model_reads_in_parts(store):
    def small(request):
        if len(texts(request)[1]) > 6000:
            raise ContextOverflow("too long")
        return f"SUMMARY {len(model.requests)}"

    model = Responder(small)
    replies = ToolCall("fetch", {"size": 10_000}), ContextOverflow("too long"), crash, "ok"
    agent = scripted(*replies, tools=[fetch], middleware=[Summarize(model)])
    with pytest.raises(Crash):
        await Runner(agent, store=store).run("go", run_id="r")
    await Runner(agent, store=store).resume("r")
    assert len(model.requests) == 3 and "SUMMARY 2" in texts(model.requests[2])[1]
    assert "SUMMARY 3" in texts(requests_of(agent)[-1])[0]


async def test_each_transcript_is_saved_and_points_to_the_one_before():
    agent = scripted(
        FETCH, FETCH, "ok", tools=[fetch], middleware=[Summarize(writer(), max_messages=2, backend=StateBackend())]
    )
    state = (await Runner(agent, store="memory").run("go")).state
    first, second = [key.removeprefix("file:") for key in state if key.startswith("file:")]
    assert second in texts(requests_of(agent)[-1])[0] and first in state[f"file:{second}"]
    assert "x" * 400 in state[f"file:{first}"]


@pytest.mark.parametrize("shorten", [Trim(3), Summarize(writer(), max_messages=3)])
async def test_agents_md_is_still_there_once_and_so_is_a_pinned_message(tmp_path, shorten):
    (tmp_path / "AGENTS.md").write_text("Use tabs.")
    note = Message("user", (Text("Mind the gap."),), author=PINNED)
    pin = Middleware(before_model=lambda ctx, request: request.replace(messages=[note, *request.messages]))
    agent = scripted(*[FETCH] * 3, "ok", tools=[fetch], middleware=[pin, shorten, AgentsMd(tmp_path / "AGENTS.md")])
    await Runner(agent, store="memory").run("go")
    for request in requests_of(agent):
        assert "Use tabs." in texts(request)[0] and str(texts(request)).count("Use tabs.") == 1
        assert request.messages[1] == note


async def test_clearing_comes_first_and_spoils_no_summary():
    model = writer()
    middleware = [Reduce(max_tokens=1000), Summarize(model, max_tokens=1000, max_messages=6)]
    replies = *[FETCH] * 4, reporting(2000, FETCH), "ok"
    agent = scripted(*replies, tools=[fetch], middleware=middleware)
    await Runner(agent, store="memory").run("go")
    assert len(model.requests) == 1 and texts(requests_of(agent)[-1])[2] == Reduce.cleared_text


async def test_a_thousand_turns_stay_under_the_limit_and_store_in_proportion(tmp_path):
    async def stored_bytes(turns: int) -> int:
        def work(request):
            sizes.append(sum(map(len, texts(request))) // 4)
            return FETCH if len(sizes) < turns else "done"

        sizes = []
        middleware = [Summarize(writer(), max_tokens=2000)]
        agent = Agent("agent", model=Responder(work), tools=[fetch], middleware=middleware, max_turns=turns)
        runner = Runner(agent, store="memory")
        assert (await runner.run("go", run_id="r")).output == "done" and 1500 < max(sizes) <= 2000
        return sum(map(len, (await runner.store.load("r")).batches))

    assert await stored_bytes(1000) < 10.5 * await stored_bytes(100)


async def test_the_estimate_counts_the_instruction_tools_and_media_until_usage_is_reported():
    seen = []
    summarize = Summarize(counter=lambda request: seen.append(estimate_tokens(request)) or 0)
    agent = scripted("ok", instruction="i" * 400, tools=[fetch], middleware=[summarize])
    picture = Image.from_url("https://pictures.test/a.png")
    await Runner(agent, store="memory").run([Message.user("u" * 400), Message.user(picture)])
    assert 1710 < seen[0] < 1750
