import asyncio
from collections.abc import AsyncIterator, Callable, Iterator
from pathlib import Path
from typing import Any

import pytest

from tests.mcp_tools.support import HttpShop, Shop, StdioShop


@pytest.fixture
def stdio(tmp_path: Path) -> Iterator[StdioShop]:
    yield (shop := StdioShop(tmp_path))
    assert shop.alive == []


@pytest.fixture
def serve(tmp_path: Path) -> Iterator[Callable[..., HttpShop]]:
    shops: list[HttpShop] = []

    def start(**options: Any) -> HttpShop:
        shops.append(HttpShop(tmp_path, **options))
        return shops[-1]

    yield start
    for shop in shops:
        shop.stop()


@pytest.fixture
def http(serve: Callable[..., HttpShop]) -> HttpShop:
    return serve()


@pytest.fixture(params=["stdio", "http", "http with sessions"])
def shop(request: pytest.FixtureRequest, stdio: StdioShop, serve: Callable[..., HttpShop]) -> Shop:
    return stdio if request.param == "stdio" else serve(sessions=request.param != "http")


@pytest.fixture
async def opened() -> AsyncIterator[Callable[..., Any]]:
    """Makes a shop's toolset, and checks afterwards that closing it leaves no task."""
    toolsets = []

    def make(shop: Any, **options: Any) -> Any:
        toolsets.append(shop.toolset(**options))
        return toolsets[-1]

    yield make
    for toolset in toolsets:
        await toolset.close()
    assert asyncio.all_tasks() == {asyncio.current_task()}
