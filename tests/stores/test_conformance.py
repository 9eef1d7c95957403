from collections.abc import Callable
from pathlib import Path

import pytest

from bide import Runner, ToolCall
from bide.stores import Store, open_store
from bide.testing import StoreConformance
from bide.tools import ask_user
from tests.servers import ALL_STORES
from tests.support import answer, scripted


class TestEveryStore(StoreConformance):
    @pytest.fixture(autouse=True, params=ALL_STORES)
    def _url(self, request: pytest.FixtureRequest, new_store_url: Callable[..., str]) -> None:
        self.url = new_store_url(request.param)

    def new_store(self, folder: Path) -> Store:
        return open_store(self.url)


@pytest.mark.parametrize("store", ALL_STORES, indirect=True)
async def test_nul_characters_and_lone_surrogates_break_no_run(store: Store) -> None:
    odd = "\x00\ud800"

    def echo(text: str) -> dict[str, str]:
        return {odd: text + odd}

    def fail() -> None:
        raise ValueError(odd)

    calls = ToolCall("echo", {"text": "\x00"}), ToolCall("fail"), ToolCall("ask_user", {"question": "\x00?"})
    agent, state = scripted(*calls, "a\x00b", tools=[echo, fail, ask_user]), {"k": "\x00", "user:k": "\x00"}
    async with Runner(agent, store=store) as first, Runner(agent, store=store) as second:
        result = await answer(second, await first.run(odd, user_id="u", state=state), "\x00")
        assert (result.status, result.output, result.state) == ("completed", "a\x00b", state)
        assert await first.get(result.run_id) == result
