"""An owner that was taken for dead, and wakes up again."""

import asyncio

import pytest

from bide import RunLost, Runner, Store, ToolCall
from bide.testing import Request
from tests.promises.trials import WatchedStore
from tests.servers import ALL_STORES
from tests.support import scripted


async def check_a_lost_owner_is_fenced_off(store: Store) -> None:
    payments, owners = list[int](), list[int]()
    asleep, awake = asyncio.Event(), asyncio.Event()

    def pay(amount: int) -> str:
        payments.append(amount)
        return "Paid."

    async def oversleep(request: Request) -> ToolCall:
        asleep.set()
        await awake.wait()
        return ToolCall("pay", {"amount": 1})

    async def note(owner: int) -> None:
        owners.append(owner)

    async with (
        Runner(scripted(oversleep, "Old.", tools=[pay]), store=WatchedStore(store, note)) as old,
        Runner(scripted(ToolCall("pay", {"amount": 2}), "New.", tools=[pay]), store=store) as new,
    ):
        run = await old.run("Pay.").start()
        await asleep.wait()
        await store.release(owners[0])
        await new.resume(run.run_id)
        stored = await store.load(run.run_id)

        awake.set()
        [ending] = await asyncio.gather(run, return_exceptions=True)

        assert payments == [2], "the lost owner had an effect"
        assert isinstance(ending, RunLost)
        assert await store.load(run.run_id) == stored
        assert (await new.get(run.run_id)).output == "New."


@pytest.mark.parametrize("store", ALL_STORES, indirect=True)
async def test_an_owner_that_lost_its_run_writes_nothing_and_starts_no_effect(store: Store) -> None:
    await check_a_lost_owner_is_fenced_off(store)
