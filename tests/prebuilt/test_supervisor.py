import pytest
from pydantic import BaseModel

from bide import Runner, SequentialAgent, TooManyTransfers, UsageError
from bide.compose import END, START, Graph
from bide.prebuilt import Supervisor
from bide.tools import exit, exit_loop
from tests.prebuilt.support import WORK, Stop, every_stop
from tests.support import custom, requests_of, scripted
from tests.teams import EXIT_LOOP, asked, exit_with, run, said, seen, transfer


class Verdict(BaseModel):
    ok: bool


def lead(*replies, name="lead", **options):
    return scripted(*replies, name=name, **options)


async def test_control_returns_after_each_worker_until_the_lead_answers():
    finder, adder = scripted("2 and 3.", name="finder", description="Finds."), scripted("5.", name="adder")
    boss = lead(transfer("finder"), transfer("adder"), "It is 5.", output_key="answer")
    result = await run(Supervisor("team", boss, [finder, adder]))
    assert (result.output, result.state) == ("It is 5.", {"answer": "It is 5."})
    assert "- finder: Finds.\n- adder" in requests_of(boss)[0].instruction
    assert said("finder", "2 and 3.") in seen(adder) and seen(boss)[-1] == said("adder", "5.")


async def test_workers_cannot_transfer_to_each_other_even_if_they_try():
    first, second = scripted(transfer("second"), "Alone, then.", name="first"), scripted(name="second")
    assert (await run(Supervisor("team", lead(transfer("first"), "Done."), [first, second]))).output == "Done."
    assert requests_of(first)[0].tools == [] and asked(second) == [0]


async def test_the_agents_passed_in_stay_as_they_were():
    worker, boss = scripted("Mine.", name="worker"), lead("Alone.")
    before = dict(vars(worker)), dict(vars(boss))
    Supervisor("team", boss, [worker])
    assert (vars(worker), vars(boss)) == before
    assert (await run(boss)).output == "Alone." and requests_of(boss)[0].tools == []


async def test_control_returns_from_every_kind_of_worker():
    async def own(ctx, input):
        return f"custom {input}"

    def shout(text: str) -> str:
        return text.upper()

    graph = Graph("graph").add_node("shout", shout).add_edge(START, "shout").add_edge("shout", END).compile()
    workers = [
        custom(own),
        graph,
        SequentialAgent("flow", [scripted("in order", name="inside")]),
        scripted(transfer("expert"), name="desk", sub_agents=[scripted("passed on", name="expert")]),
        scripted(EXIT_LOOP, name="leaver", tools=[exit_loop]),
        Supervisor("inner", lead(transfer("hand"), "inner done", name="chief"), [scripted("handy", name="hand")]),
    ]
    boss = lead(*[transfer(worker.name) for worker in workers], "Done.")
    assert (await run(Supervisor("team", boss, workers))).output == "Done."
    heard = {"custom": "custom go", "graph": "GO", "inside": "in order", "expert": "passed on", "chief": "inner done"}
    assert [seen(boss).count(said(*each)) for each in heard.items()] == [1] * 5


@pytest.mark.parametrize("who", ["lead", "worker"])
async def test_an_exit_ends_it(who):
    worker = scripted(exit_with("Bye.") if who == "worker" else "Done.", name="worker", tools=[exit])
    boss = lead(transfer("worker"), exit_with("Bye."), tools=[exit])
    assert (await run(Supervisor("team", boss, [worker]))).output == "Bye."
    assert asked(boss) == [1 if who == "worker" else 2]


async def test_the_next_turn_starts_at_the_lead_even_if_a_worker_spoke_last(store):
    worker = scripted(exit_with("Bye."), name="worker", tools=[exit])
    boss = lead(transfer("worker"), "Hello again.")
    team = Supervisor("team", boss, [worker])
    await run(team, store, session_id="s")
    assert (await run(team, store, "Back.", session_id="s")).output == "Hello again."
    assert (seen(boss)[0], seen(boss)[-1]) == ("go", "Back.")


async def test_it_has_the_leads_types_sub_agents_and_global_instruction(store):
    worker = scripted("Fine.", name="worker")
    options = {"input_type": Verdict, "output_type": Verdict, "global_instruction": "Be brief."}
    team = Supervisor("team", lead(transfer("worker"), '{"ok": true}', sub_agents=[worker], **options))
    async with Runner(team, store=store) as runner:
        await runner.run(Verdict(ok=False), run_id="r")
        assert (await runner.get("r")).output == Verdict(ok=True)
    assert (requests_of(worker)[0].instruction, seen(worker)[0]) == ("Be brief.", '{"ok":false}')


async def test_a_long_supervision_meets_only_its_own_limit_and_goes_on_when_that_is_raised():
    boss, worker = lead(*[transfer("worker")] * 210, "Done."), scripted(*["OK"] * 210, name="worker")
    async with Runner(Supervisor("team", boss, [worker]), store="memory") as runner:
        with pytest.raises(TooManyTransfers, match="after 100 rounds"):
            await runner.run("go", run_id="r")
        async with Runner(Supervisor("team", boss, [worker], max_rounds=300), store=runner.store) as roomier:
            assert (await roomier.resume("r")).output == "Done."
    assert (len(boss.model.requests), len(worker.model.requests)) == (211, 210)


@every_stop
async def test_a_stop_in_a_nested_worker_resumes_there(store, how):
    stop = Stop(how)
    early, worker = scripted("Early.", name="early"), scripted(WORK, "Worked.", tools=[stop.work], tool_errors="raise")
    chief, boss = lead(transfer("agent"), "Inner.", name="chief"), lead(transfer("early"), transfer("inner"), "Done.")
    team = Supervisor("team", boss, [early, Supervisor("inner", chief, [worker])])
    assert (await stop.and_resume(team, store)).output == "Done."
    assert asked(boss, early, chief, worker) == [3, 1, 2, 2]


def test_mistakes_are_refused_when_it_is_built():
    worker = scripted(name="worker")
    for arguments, message in [
        ((SequentialAgent("flow", []), [worker]), "must be an Agent"),
        ((lead(), []), "one or more workers"),
        ((lead(), worker), "a list of"),
        ((lead(), [print]), "must be agents"),
        ((lead(), [worker, worker]), "named 'worker'"),
        ((lead(name="team"), [worker]), "named 'team'"),
    ]:
        with pytest.raises(UsageError, match=message):
            Supervisor("team", *arguments)
