"""What each provider demands of a request: the types in its SDK, and its rules for a history."""

import re

from anthropic.types.beta.message_create_params import MessageCreateParams as BetaParams
from anthropic.types.message_create_params import MessageCreateParams
from google.genai import types
from openai.types.chat.completion_create_params import CompletionCreateParams
from openai.types.responses.response_create_params import ResponseCreateParams
from pydantic import BaseModel, Field

from tests.mock_openai import history_problem
from tests.mock_server import Json, Request
from tests.sdk_types import assert_fits

SAMPLING = ("temperature", "top_p", "top_k")  # Older Claudes take them, but the SDK has dropped them.


def accepted(protocol: str, request: Request) -> Json:
    """The request's body, once it has passed."""
    rules = {"openai-chat": _chat, "openai-responses": _responses, "anthropic": _anthropic, "gemini": _gemini}
    rules[protocol](request)
    return request.body


def _assert_plain(words: list[str]) -> None:
    assert all(re.fullmatch("[a-zA-Z0-9_-]+", word) for word in words), words


def _chat(request: Request) -> None:
    assert history_problem(request.messages) is None
    assert_fits(request.body, CompletionCreateParams)
    _assert_plain([call["function"]["name"] for turn in request.messages for call in turn.get("tool_calls", ())])


def _responses(request: Request) -> None:
    assert_fits(request.body, ResponseCreateParams)
    unanswered, seen = [], []
    for item, following in zip(request.body["input"], [*request.body["input"][1:], {}], strict=True):
        match item.get("type"):
            case "function_call":
                _assert_plain([item["name"]])
                unanswered.append(item["call_id"])
                seen.append(item["call_id"])
            case "function_call_output":
                unanswered.remove(item["call_id"])
            case "reasoning":
                assert "id" in following
            case None:
                assert not unanswered
                assert item["content"] or item["role"] != "assistant"
    assert not unanswered
    assert len({*seen} - {""}) == len(seen)


def _anthropic(request: Request) -> None:
    kind = BetaParams if "anthropic-beta" in request.headers else MessageCreateParams
    assert_fits({key: value for key, value in request.body.items() if key not in SAMPLING}, kind)
    calls, seen = [], []
    for index, turn in enumerate(request.messages):
        blocks = turn["content"]
        assert turn["role"] == ("user", "assistant")[index % 2]
        assert "thinking" not in blocks[-1]["type"]
        assert all(block["text"].strip() for block in blocks if block["type"] == "text")
        assert [block.get("tool_use_id") for block in blocks[: len(calls)]] == calls
        calls = [block["id"] for block in blocks if block["type"] == "tool_use"]
        assert not calls or blocks[-1]["type"] != "text"
        assert turn["role"] == "user" or not any(block["type"] in ("image", "document") for block in blocks)
        _assert_plain([block[key] for block in blocks if block["type"] == "tool_use" for key in ("id", "name")])
        seen += calls
    assert len(set(seen)) == len(seen)


class _GeminiBody(BaseModel):
    """The SDK has a type for each field of the request, but none for the whole."""

    contents: list[types.Content]
    system_instruction: types.Content | None = Field(None, alias="systemInstruction")
    tools: list[types.Tool] | None = None
    tool_config: types.ToolConfig | None = Field(None, alias="toolConfig")
    generation_config: types.GenerationConfig | None = Field(None, alias="generationConfig")
    safety_settings: list[types.SafetySetting] | None = Field(None, alias="safetySettings")


def _gemini(request: Request) -> None:
    assert_fits(request.body, _GeminiBody)
    contents = request.body["contents"]
    assert contents[0]["role"] == contents[-1]["role"] == "user"
    for content, following in zip(contents, [*contents[1:], {"role": "", "parts": []}], strict=True):
        assert content["parts"]
        assert {"text": ""} not in content["parts"]
        assert (content["role"], following["role"]) != ("model", "model")
        calls = [part for part in content["parts"] if "functionCall" in part]
        results = [part["functionResponse"] for part in following["parts"] if "functionResponse" in part]
        asked = [(part["functionCall"]["name"], part["functionCall"].get("id")) for part in calls]
        assert asked == [(result["name"], result.get("id")) for result in results]
        if calls:
            assert len(results) == len(following["parts"])
            assert "thoughtSignature" in calls[0] or "gemini-3" not in request.path
