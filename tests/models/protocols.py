"""The four protocols side by side: a model for each, and small made-up replies with most kinds of block."""

import json
from typing import Any

from bide.models import Anthropic, Gemini, OpenAIChat, OpenAIResponses
from tests.mock_server import Json, Raw, Request, event

CLASSES = {"openai-chat": OpenAIChat, "openai-responses": OpenAIResponses, "anthropic": Anthropic, "gemini": Gemini}
PROTOCOLS = list(CLASSES)
TEXT, REASONING, ARGUMENTS = "Tea is 3 €. 茶🍵", "Look it up.", {"item": "tea", "sizes": [1, 2]}
_JSON, _URL = json.dumps(ARGUMENTS), "https://tea.test/prices"


def model_for(protocol: str, origin: str | None, **options: Any) -> Any:
    """It retries only if told to, and then without waiting."""
    model = CLASSES[protocol]("mock", **{"base_url": origin, "max_retries": 0, **options})
    model.backoff = 0
    return model


def hello(request: Request) -> Raw:
    """A whole reply in the protocol that the request speaks."""
    path = request.path.partition("?")[0]
    if path.endswith("/chat/completions"):
        body: Json = {"choices": [{"message": {"content": "Hello"}, "finish_reason": "stop"}]}
    elif path.endswith("/responses"):
        body = {"status": "completed", "output": [{"type": "message", "content": [{"text": "Hello"}]}]}
    elif path.endswith("enerateContent"):
        body = {"candidates": [{"content": {"parts": [{"text": "Hello"}]}, "finishReason": "STOP"}]}
    else:
        body = {"type": "message", "content": [{"type": "text", "text": "Hello"}], "stop_reason": "end_turn"}
    return Raw(json.dumps(body))


def sample(protocol: str, stream: bool, text: tuple[str, str] = (TEXT[:7], TEXT[7:])) -> list[str]:
    """The events, or the whole body, of a reply with `REASONING`, the text in two pieces and a call of `buy`."""
    whole, events = _SAMPLES[protocol](*text)
    return [event(data) for data in events] if stream else [json.dumps(whole, ensure_ascii=False)]


def _chat(first: str, second: str) -> tuple[Json, list[Any]]:
    details = [{"type": "reasoning.text", "text": REASONING, "signature": "c2ln", "index": 0}]
    thought = {"role": "assistant", "reasoning": REASONING, "reasoning_details": details}
    cited = {"annotations": [{"type": "url_citation", "url_citation": {"url": _URL, "start_index": 0, "end_index": 3}}]}
    call = {"index": 0, "id": "c1", "type": "function", "extra_content": {"google": {"thought_signature": "c2ln"}}}
    usage = {"prompt_tokens": 10, "completion_tokens": 5, "prompt_tokens_details": {"cached_tokens": 2}}
    deltas = [
        thought,
        {"content": first},
        {"content": second, **cited},
        {"tool_calls": [{**call, "function": {"name": "buy", "arguments": _JSON[:9]}}]},
        {"tool_calls": [{"index": 0, "function": {"arguments": _JSON[9:]}}]},
    ]
    events: list[Any] = [{"choices": [{"index": 0, "delta": delta}]} for delta in deltas]
    events += [{"choices": [{"delta": {}, "finish_reason": "tool_calls"}]}, {"choices": [], "usage": usage}, "[DONE]"]
    calls = [{**call, "function": {"name": "buy", "arguments": _JSON}}]
    message = {**thought, **cited, "content": first + second, "tool_calls": calls}
    return {"choices": [{"index": 0, "message": message, "finish_reason": "tool_calls"}], "usage": usage}, events


def _responses(first: str, second: str) -> tuple[Json, list[Any]]:
    source = {"type": "url_citation", "url": _URL, "title": "Prices", "start_index": 0, "end_index": 3}
    part = {"type": "output_text", "text": first + second, "annotations": [source]}
    summary = [{"type": "summary_text", "text": REASONING}]
    items = [
        {"type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": "c2ln"},
        {"type": "web_search_call", "id": "ws_1", "status": "completed", "action": {"type": "search", "query": "tea"}},
        {"type": "message", "id": "msg_1", "role": "assistant", "phase": "commentary", "content": [part]},
        {"type": "function_call", "id": "fc_1", "call_id": "c1", "name": "buy", "arguments": _JSON},
    ]
    pieces = [
        [("reasoning_summary_text", REASONING)],
        [],
        [("output_text", first), ("output_text", second)],
        [("function_call_arguments", _JSON[:9]), ("function_call_arguments", _JSON[9:])],
    ]
    events: list[Any] = [{"type": "response.created", "response": {"status": "in_progress", "output": []}}]
    for index, item in enumerate(items):
        begun = {key: item[key] for key in ("type", "id", "call_id", "name") if key in item}
        events.append({"type": "response.output_item.added", "output_index": index, "item": begun})
        events += [{"type": f"response.{kind}.delta", "output_index": index, "delta": d} for kind, d in pieces[index]]
        events.append({"type": "response.output_item.done", "output_index": index, "item": item})
    whole = {"status": "completed", "output": items, "usage": {"input_tokens": 10, "output_tokens": 5}}
    return whole, [*events, {"type": "response.completed", "response": whole}]


def _anthropic(first: str, second: str) -> tuple[Json, list[Any]]:
    source = {"type": "web_search_result_location", "url": _URL, "cited_text": "Tea", "encrypted_index": "aQ=="}
    found = [{"type": "web_search_result", "url": _URL, "title": "Prices", "encrypted_content": "c2ln"}]
    blocks = [
        {"type": "thinking", "thinking": REASONING, "signature": "c2ln"},
        {"type": "redacted_thinking", "data": "c2ln"},
        {"type": "server_tool_use", "id": "srvtoolu_1", "name": "web_search", "input": {"query": "tea"}},
        {"type": "web_search_tool_result", "tool_use_id": "srvtoolu_1", "content": found},
        {"type": "text", "text": first + second, "citations": [source]},
        {"type": "tool_use", "id": "c1", "name": "buy", "input": ARGUMENTS},
    ]
    pieces: dict[int, list[tuple[str, str, Any]]] = {
        0: [("thinking", "thinking", REASONING), ("signature", "signature", "c2ln")],
        2: [("input_json", "partial_json", '{"query": "tea"}')],
        4: [("citations", "citation", source), ("text", "text", first), ("text", "text", second)],
        5: [("input_json", "partial_json", _JSON[:9]), ("input_json", "partial_json", _JSON[9:])],
    }
    message = {"type": "message", "role": "assistant", "content": [], "usage": {"input_tokens": 10, "output_tokens": 1}}
    events: list[Any] = [{"type": "message_start", "message": message}, {"type": "ping"}]
    for index, block in enumerate(blocks):
        begun = {
            k: type(v)() if k in ("thinking", "signature", "text", "citations", "input") else v
            for k, v in block.items()
        }
        events.append({"type": "content_block_start", "index": index, "content_block": begun})
        for kind, key, value in pieces.get(index, ()):
            events.append(
                {"type": "content_block_delta", "index": index, "delta": {"type": f"{kind}_delta", key: value}}
            )
        events.append({"type": "content_block_stop", "index": index})
    events.append({"type": "message_delta", "delta": {"stop_reason": "tool_use"}, "usage": {"output_tokens": 5}})
    ending = {"content": blocks, "stop_reason": "tool_use", "usage": {"input_tokens": 10, "output_tokens": 5}}
    return message | ending, [*events, {"type": "message_stop"}]


def _gemini(first: str, second: str) -> tuple[Json, list[Any]]:
    parts = [
        {"text": REASONING, "thought": True},
        {"executableCode": {"language": "PYTHON", "code": "print(3)"}},
        {"codeExecutionResult": {"outcome": "OUTCOME_OK", "output": "3"}},
        {"text": first},
        {"text": second},
        {"inlineData": {"mimeType": "image/png", "data": "cGljdHVyZQ=="}},
        {"functionCall": {"name": "buy", "args": ARGUMENTS, "id": "c1"}, "thoughtSignature": "c2ln"},
    ]
    grounding = {
        "webSearchQueries": ["tea"],
        "groundingChunks": [{"web": {"uri": _URL, "title": "Prices"}}],
        "groundingSupports": [{"segment": {"text": "Tea", "endIndex": 3}, "groundingChunkIndices": [0]}],
    }

    def response(parts: list[Any], **ending: Any) -> Json:
        usage = {"promptTokenCount": 10, "candidatesTokenCount": 5 if ending else 1}
        return {"candidates": [{"content": {"role": "model", "parts": parts}, **ending}], "usageMetadata": usage}

    ending = {"finishReason": "STOP", "groundingMetadata": grounding}
    return response(parts, **ending), [*(response([part]) for part in parts[:-1]), response(parts[-1:], **ending)]


_SAMPLES = {"openai-chat": _chat, "openai-responses": _responses, "anthropic": _anthropic, "gemini": _gemini}
