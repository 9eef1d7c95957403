"""Teams on a real model. A small one will do, so these assert on what bide did, never on the wording."""

import os

import pytest

from bide import Agent, LoopAgent, Runner, SequentialAgent, Settings
from bide.tools import exit_loop
from tests.support import events_of

MODEL = os.environ.get("BIDE_LIVE_MODEL", "")
pytestmark = [pytest.mark.live, pytest.mark.skipif(not MODEL, reason="Set BIDE_LIVE_MODEL to a model string.")]


def live(name: str, instruction: str, **options) -> Agent:
    return Agent(
        name, model=MODEL, instruction=instruction, settings=Settings(temperature=0, max_tokens=200), **options
    )


async def test_a_model_transfers_to_the_specialist_who_answers():
    options = {"transfer_to_parent": False, "transfer_to_peers": False}
    billing = live("billing", "You work in billing. Reply in one sentence.", description="Invoices.", **options)
    weather = live("weather", "You know the weather. Reply in one sentence.", description="Weather.", **options)
    triage = live("triage", "Never answer yourself. Call transfer_to_agent.", sub_agents=[billing, weather])

    async with Runner(triage) as runner:
        run = runner.run("My invoice is wrong. Transfer me to billing.")
        events, result = await events_of(run), await run

    assert [(event.agent, event.target) for event in events if event.type == "transfer"] == [("triage", "billing")]
    assert (result.status, result.messages[-1].author) == ("completed", "billing")
    assert result.output and result.output == result.messages[-1].text


async def test_a_loop_runs_to_its_last_round():
    writer = live("writer", "Write a slogan of five words. Use the critic's advice, if any.", output_key="draft")
    critic = live("critic", "In one short sentence, say how to improve this slogan: {draft}")

    async with Runner(LoopAgent("revise", [writer, critic], max_iterations=2)) as runner:
        result = await runner.run("A bicycle shop.")

    assert [message.author for message in result.messages] == [None, "writer", "critic", "writer", "critic"]
    assert (result.state["draft"], result.output) == (result.messages[3].text, result.messages[4].text)


async def test_a_model_leaves_a_loop_and_what_follows_runs():
    checker = live("checker", "When the work is done, call exit_loop.", tools=[exit_loop])
    closer = live("closer", "Say goodbye in one short sentence.")

    async with Runner(SequentialAgent("job", [LoopAgent("rounds", [checker], max_iterations=3), closer])) as runner:
        result = await runner.run("The work is done. Leave the loop.")

    *_, left, goodbye = result.messages
    assert [(result.name, result.is_error) for result in left.tool_results] == [("exit_loop", False)]
    assert (result.status, goodbye.author) == ("completed", "closer")
