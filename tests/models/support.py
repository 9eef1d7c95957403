import asyncio
import json
import random
import traceback
from pathlib import Path
from typing import Any

import aiohttp
import pytest

from bide.errors import ModelError
from bide.events import ModelDelta
from bide.messages import Message
from bide.models import Model, StreamingModel
from tests.mock_openai import PATIENCE, Raw, Request

HI = [Message.user("Hi")]
RECORDINGS = Path(__file__).parents[3] / "shared" / "wire"


def recording(protocol: str, name: str) -> tuple[dict[str, Any], Raw]:
    """A real provider's exchange and its response. They are kept outside the repository, so this may skip the test."""
    if not (RECORDINGS / protocol).is_dir():
        pytest.skip(f"the recordings are not in ../shared/wire/{protocol}")
    recorded = json.loads((RECORDINGS / protocol / f"{name}.json").read_text(encoding="utf-8"))
    response = recorded["response"]
    return recorded, Raw(response["body"], response["status"], {"Content-Type": response["content_type"]})


def recording_names(protocol: str) -> list[str]:
    return sorted(path.stem for path in (RECORDINGS / protocol).glob("*.json")) or ["absent"]


def read_in_pieces(monkeypatch: pytest.MonkeyPatch, most_bytes: int, seed: str) -> None:
    """The network would join small writes again, so the split is made where the bytes are read."""
    sizes = random.Random(seed)
    monkeypatch.setattr(aiohttp.StreamReader, "readany", lambda self: self.read(sizes.randint(1, most_bytes)))


def granted(token: str, seconds: int = 3600) -> dict[str, Any]:
    """What Google's token server answers."""
    return {"access_token": token, "expires_in": seconds, "token_type": "Bearer"}


async def streamed(model: StreamingModel, messages: list[Message] = HI) -> tuple[list[ModelDelta], Message]:
    async with model.stream(messages) as stream:
        return [delta async for delta in stream], await stream.reply()


async def ask(model: StreamingModel, stream: bool) -> Message:
    return (await streamed(model))[1] if stream else await model.generate(HI)


async def failure(model: Model, **options: Any) -> ModelError:
    with pytest.raises(ModelError) as caught:
        await model.generate(HI, **options)
    return caught.value


async def is_closed(request: Request) -> bool:
    return await asyncio.to_thread(request.closed.wait, PATIENCE)


def whole(finish_reason: str | None = "stop", **message: Any) -> Raw:
    return Raw(json.dumps({"choices": [{"message": message, "finish_reason": finish_reason}]}))


def everything_shown(error: BaseException) -> str:
    return "".join(traceback.format_exception(error)) + repr((error, error.__cause__, error.__context__))
