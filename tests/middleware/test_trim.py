import pytest

from bide import Approve, Message, Runner, UsageError
from bide.middleware import Trim
from tests.middleware.talk import FETCH, PAY, crash, fetch, pay, rounds, texts
from tests.support import Crash, answer, requests_of, scripted


@pytest.mark.parametrize("limit", range(1, len(rounds()) + 2))
async def test_every_cut_keeps_the_instruction_a_user_message_and_whole_rounds(limit):
    agent = scripted("ok", instruction="Be brief.", middleware=[Trim(limit)])
    await Runner(agent, store="memory").run(rounds())
    system, opening, *rest = requests_of(agent)[0].messages
    assert system.text == "Be brief." and opening.text in ("first", "second")
    assert [each.content for each in rest] == [each.content for each in rounds()[-len(rest) :]]
    assert limit - 4 < len(rest) + 1 <= max(limit, 5)


async def test_a_chat_keeps_its_system_messages_and_the_newest_and_the_session_keeps_all(store):
    agent = scripted("a", "b", "c", middleware=[Trim(3)])
    runner = Runner(agent, store=store)
    for said in [Message.system("Rule"), Message.user("1")], "2", "3":
        await runner.run(said, session_id="s")
    assert texts(requests_of(agent)[-1]) == ["Rule", "2", "b", "3"]
    assert len((await runner.get_session("s")).messages) == 7


async def test_it_trims_alike_after_a_pause_and_a_crash(store):
    agent = scripted(FETCH, PAY, crash, "done", tools=[fetch, pay], middleware=[Trim(3)])
    runner = Runner(agent, store=store)
    with pytest.raises(Crash):
        await answer(runner, await runner.run("go", run_id="r"), Approve())
    await runner.resume("r")
    assert [texts(each) for each in requests_of(agent)[2:]] == [["go", "", "paid"]] * 2


@pytest.mark.parametrize("limit", [0, -1, "5", 2.5])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(UsageError, match="max_messages"):
        Trim(limit)
