import base64
import json
import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import pytest
from pydantic import BaseModel, Field

from bide.errors import ModelError, UnsupportedContent
from bide.messages import Audio, Citation, File, Image, Message, Reasoning, ServerToolCall, Text, ToolCall, Video
from bide.models import Gemini, Settings, Vertex
from tests.mock_server import Json, MockServer, Request
from tests.models.rules import accepted
from tests.models.support import HI, recording, streamed

NEW, OLD = "gemini-3-flash-preview", "gemini-2.5-flash"
OK = {"candidates": [{"content": {"parts": [{"text": "OK"}]}, "finishReason": "STOP"}]}
PLACEHOLDER = {"thoughtSignature": base64.b64encode(b"skip_thought_signature_validator").decode()}
PNG, WAV = Image("image/png", b"png"), Audio("audio/wav", b"wav")
PNG_PART = {"inlineData": {"mimeType": "image/png", "data": "cG5n"}}
WAV_PART = {"inlineData": {"mimeType": "audio/wav", "data": "d2F2"}}
TABLE = File("text/csv", b"a,b", name="t.csv")


@dataclass
class Spec:
    name: str
    description: str = "Does it."
    schema: Json = field(default_factory=lambda: {"type": "object", "properties": {}})


class Server(MockServer):
    async def ask(
        self, messages: Sequence[Message] = HI, name: str = NEW, tools: Sequence[Spec] = (), **settings: Any
    ) -> Json:
        """The body that is sent, once it has passed the SDK's types and Gemini's rules for a history."""
        await Gemini(name, base_url=self.origin).generate(messages, tools=tools, settings=Settings(**settings))
        return accepted("gemini", self.requests[-1])


@pytest.fixture
def server() -> Iterator[Server]:
    with Server(default=OK) as mock:
        yield mock


def turn(*calls: ToolCall) -> list[Message]:
    return [Message.assistant(*calls), *(Message.tool(call, "done") for call in calls)]


def texts(body: Json) -> list[tuple[str, list[str]]]:
    return [(content["role"], [part["text"] for part in content["parts"]]) for content in body["contents"]]


async def test_nothing_is_sent_that_was_not_set(server: Server) -> None:
    assert await server.ask(cache=True) == {"contents": [{"role": "user", "parts": [{"text": "Hi"}]}]}
    assert "x-goog-api-key" not in server.requests[0].headers


@pytest.mark.parametrize(
    ("name", "resource"),
    [
        ("gemini-9", "models/gemini-9"),
        ("models/gemini-9", "models/gemini-9"),
        ("tunedModels/mine", "tunedModels/mine"),
        ("a b?c#d%e", "models/a%20b%3Fc%23d%25e"),
    ],
)
async def test_the_model_is_in_the_path_and_the_key_in_a_header(server: Server, name: str, resource: str) -> None:
    model = Gemini(name, base_url=f"{server.origin}/proxy/", api_key="test-key")
    await model.generate(HI)
    await streamed(model)
    assert [(request.path, request.headers["x-goog-api-key"]) for request in server.requests] == [
        (f"/proxy/v1beta/{resource}:generateContent", "test-key"),
        (f"/proxy/v1beta/{resource}:streamGenerateContent?alt=sse", "test-key"),
    ]


async def test_a_name_cannot_lead_to_another_path(server: Server) -> None:
    with pytest.raises(ModelError, match="not the name of a model"):
        await server.ask(name="../files")
    assert not server.requests


async def test_vertex_has_its_own_path_and_needs_the_type_of_a_url(server: Server) -> None:
    model = Gemini(NEW, base_url=server.origin, provider=Vertex("shop", "eu"))
    await model.generate(HI, tools=[Spec("pay")], settings=Settings(server_tools=["web_search"]))
    path = f"/v1beta1/projects/shop/locations/eu/publishers/google/models/{NEW}:generateContent"
    assert server.requests[0].path == path
    assert "toolConfig" not in server.requests[0].body
    with pytest.raises(UnsupportedContent, match="Pass media_type"):
        await model.generate([Message.user(Video.from_url("https://videos.example/watch?v=1"))])


async def test_settings_go_by_geminis_names(server: Server) -> None:
    safety = {"HARM_CATEGORY_HARASSMENT": "BLOCK_NONE"}
    extra = {"generationConfig": {"responseModalities": ["TEXT"]}}
    options = {"temperature": 0, "top_p": 0.5, "top_k": 3, "max_tokens": 9, "stop": "END", "seed": 0}
    body = await server.ask(safety=safety, extra_body=extra, **options)
    assert body["safetySettings"] == [{"category": "HARM_CATEGORY_HARASSMENT", "threshold": "BLOCK_NONE"}]
    assert body["generationConfig"] == {
        "temperature": 0,
        "topP": 0.5,
        "topK": 3,
        "maxOutputTokens": 9,
        "stopSequences": ["END"],
        "seed": 0,
        "responseModalities": ["TEXT"],
    }


@pytest.mark.parametrize(
    ("name", "key", "values"),
    [
        (NEW, "thinkingLevel", ["MINIMAL", "MINIMAL", "LOW", "MEDIUM", "HIGH", "HIGH"]),
        ("gemini-3-pro-preview", "thinkingLevel", ["LOW", "LOW", "LOW", "HIGH", "HIGH", "HIGH"]),
        ("gemini-10.1-flash", "thinkingLevel", ["LOW", "LOW", "LOW", "MEDIUM", "HIGH", "HIGH"]),
        (OLD, "thinkingBudget", [0, 512, 2048, 8192, 24576, 24576]),
        ("gemini-2.5-pro", "thinkingBudget", [128, 512, 2048, 8192, 32768, 32768]),
    ],
)
async def test_effort_becomes_the_nearest_that_the_model_has(server: Server, name: str, key: str, values: Any) -> None:
    for effort, value in zip(["none", "minimal", "low", "medium", "high", "max"], values, strict=True):
        body = await server.ask(name=name, reasoning_effort=effort)
        readable = {} if effort == "none" else {"includeThoughts": True}
        assert body["generationConfig"] == {"thinkingConfig": {key: value, **readable}}


async def test_a_model_that_cannot_think_is_not_asked_to(server: Server) -> None:
    assert "generationConfig" not in await server.ask(name="gemini-2.0-flash", reasoning_effort="high")


@pytest.mark.parametrize(
    ("choice", "config"),
    [
        ("auto", None),
        ("none", {"mode": "NONE"}),
        ("required", {"mode": "ANY"}),
        ("pay", {"mode": "ANY", "allowedFunctionNames": ["pay"]}),
    ],
)
async def test_tools_are_declared_with_their_choice(server: Server, choice: str, config: Json | None) -> None:
    body = await server.ask(tools=[pay := Spec("pay")], tool_choice=choice)
    declaration = {"name": "pay", "description": "Does it.", "parametersJsonSchema": pay.schema}
    assert body["tools"] == [{"functionDeclarations": [declaration]}]
    assert body.get("toolConfig") == (config and {"functionCallingConfig": config})


async def test_a_name_that_gemini_refuses_is_escaped_both_ways(server: Server) -> None:
    def call_all(request: Request) -> Json:
        names = [function["name"] for function in request.body["tools"][0]["functionDeclarations"]]
        assert names == ["_3d", "__3d", "_-x", "_own"]
        parts = [{"functionCall": {"name": name, "id": name}} for name in names]
        return {"candidates": [{"content": {"parts": parts}, "finishReason": "STOP"}]}

    server.add(call_all)
    tools = [Spec(name) for name in ("3d", "_3d", "-x", "_own")]
    reply = await Gemini(NEW, base_url=server.origin).generate(HI, tools=tools)
    assert [call.name for call in reply.tool_calls] == [tool.name for tool in tools]
    body = await server.ask(
        [*HI, *turn(reply.tool_calls[0], ToolCall("made up", id="b"))], NEW, tools, tool_choice="3d"
    )
    assert [part["functionCall"]["name"] for part in body["contents"][1]["parts"]] == ["_3d", "made_up"]
    assert body["toolConfig"]["functionCallingConfig"]["allowedFunctionNames"] == ["_3d"]


async def test_server_tools_combine_with_functions_from_gemini_3_on(server: Server) -> None:
    names = ["web_search", "web_fetch", "code_execution", {"googleMaps": {}}]
    declared = [{"googleSearch": {}}, {"urlContext": {}}, {"codeExecution": {}}, {"googleMaps": {}}]
    body = await server.ask(tools=[Spec("pay")], server_tools=names)
    assert (body["tools"][1:], body["toolConfig"]) == (declared, {"includeServerSideToolInvocations": True})
    body = await server.ask(name=OLD, server_tools=names)
    assert (body["tools"], body.get("toolConfig")) == (declared, None)


@pytest.mark.parametrize(
    ("options", "problem"),
    [
        ({"tool_choice": "required"}, "tool_choice 'required'"),
        ({"tool_choice": "refund", "tools": [Spec("pay")]}, "tool_choice 'refund'"),
        ({"tools": [Spec("pay up")]}, "tool name 'pay up'"),
        ({"name": OLD, "tools": [Spec("pay")], "server_tools": ["web_search"]}, "server tools together"),
        ({"name": OLD, "tools": [Spec("pay")], "response_schema": {"type": "object"}}, "schema together"),
    ],
)
async def test_what_cannot_be_honoured_is_refused(server: Server, options: Json, problem: str) -> None:
    with pytest.raises(UnsupportedContent, match=problem):
        await server.ask(**options)
    assert not server.requests


class Owner(BaseModel):
    kind: Literal["person"]
    adult: Literal[True]


class Account(BaseModel):
    pattern: str = Field(pattern="^A")
    owner: Owner = Field(description="Who has it.")


class Folder(BaseModel):
    children: list["Folder"]


async def test_a_response_schema_is_fitted_to_geminis_subset(server: Server) -> None:
    config = (await server.ask(tools=[Spec("pay")], response_schema=Account.model_json_schema()))["generationConfig"]
    assert config["responseMimeType"] == "application/json"
    assert config["responseJsonSchema"]["properties"] == {
        "pattern": {"title": "Pattern", "type": "string", "description": '{"pattern":"^A"}'},
        "owner": {"description": "Who has it.", "anyOf": [{"$ref": "#/$defs/Owner"}]},
    }
    assert config["responseJsonSchema"]["$defs"]["Owner"]["properties"] == {
        "kind": {"title": "Kind", "type": "string", "enum": ["person"]},
        "adult": {"title": "Adult", "type": "boolean", "description": '{"enum":[true]}'},
    }


async def test_a_forced_call_goes_without_the_response_schema(server: Server) -> None:
    body = await server.ask(tools=[Spec("pay")], tool_choice="pay", response_schema=Account.model_json_schema())
    assert "generationConfig" not in body


@pytest.mark.parametrize(
    ("name", "kind", "with_tools", "mode"),
    [
        (OLD, Account, False, "native"),
        (OLD, Account, True, "tool"),
        (NEW, Account, True, "native"),
        ("gemini-flash-latest", Account, True, "native"),
        (NEW, Folder, False, "tool"),
    ],
)
def test_output_is_native_where_gemini_enforces_it(
    server: Server, name: str, kind: type[BaseModel], with_tools: bool, mode: str
) -> None:
    assert Gemini(name, base_url=server.origin).output_mode(kind.model_json_schema(), with_tools) == mode


async def test_system_messages_are_gathered_and_a_users_turn_comes_first_and_last(server: Server) -> None:
    history = [Message.system("A"), Message.assistant("Hello"), Message.user(""), Message.system("B")]
    history += [Message.assistant("Anyone?"), *HI, Message.assistant(Reasoning("Hm")), *HI, Message.assistant("So")]
    body = await server.ask(history)
    assert body["systemInstruction"] == {"parts": [{"text": "A"}, {"text": "B"}]}
    assert texts(body) == [
        ("user", ["Continue."]),
        ("model", ["Hello", "Anyone?"]),
        ("user", ["Hi", "Hi"]),
        ("model", ["So"]),
        ("user", ["Continue."]),
    ]


async def test_the_first_call_without_a_signature_of_its_own_gets_the_placeholder(server: Server) -> None:
    foreign = ToolCall("pay", {"euros": 5}, "functions.pay:0", provider="other", opaque={"thoughtSignature": "eA=="})
    second = ToolCall("log", id="b")
    history = [*HI, Message.assistant(foreign, second), Message.tool(foreign, "Paid")]
    history.append(Message.tool(second, "Disk full", is_error=True))
    calls = [
        {"functionCall": {"name": "pay", "id": "functions.pay:0", "args": {"euros": 5}}},
        {"functionCall": {"name": "log", "id": "b", "args": {}}},
    ]
    _, asked, answered = (await server.ask(history))["contents"]
    assert asked["parts"] == [calls[0] | PLACEHOLDER, calls[1]]
    responses = [part["functionResponse"]["response"] for part in answered["parts"]]
    assert responses == [{"output": "Paid"}, {"error": "Disk full"}]
    assert (await server.ask(history, OLD))["contents"][1]["parts"] == calls


async def test_media_goes_as_data_or_by_url(server: Server) -> None:
    urls = File.from_url("gs://bucket/a.pdf"), Video.from_url("https://videos.example/watch?v=1")
    body = await server.ask([Message.user("See", PNG, WAV, TABLE, *urls)])
    assert body["contents"][0]["parts"] == [
        *({"text": "See"}, PNG_PART, WAV_PART, {"text": "[file t.csv]\na,b"}),
        {"fileData": {"mimeType": "application/pdf", "fileUri": "gs://bucket/a.pdf"}},
        {"fileData": {"fileUri": "https://videos.example/watch?v=1"}},
    ]


async def test_a_tools_media_is_in_its_result_or_else_after_all_results(server: Server) -> None:
    asked, _, other = turn(call := ToolCall("look", id="a"), ToolCall("log", id="b"))
    history = [*HI, asked, Message.tool(call, "Found", PNG, WAV, TABLE), other]
    result = {"name": "look", "id": "a", "response": {"output": "Found\n\n[file t.csv]\na,b"}}
    audio = [{"text": "[audio audio/wav] from look (a):"}, WAV_PART]
    *_, results, after = (await server.ask(history))["contents"]
    assert (results["parts"][0], after["parts"]) == ({"functionResponse": result | {"parts": [PNG_PART]}}, audio)
    *_, results, after = (await server.ask(history, OLD))["contents"]
    assert results["parts"][0] == {"functionResponse": result}
    assert after["parts"] == [{"text": "[image image/png] from look (a):"}, PNG_PART, *audio]


@pytest.mark.parametrize("name", [NEW, OLD])
async def test_any_history_makes_a_valid_request(server: Server, name: str) -> None:
    own = {"provider": f"gemini@127.0.0.1:{server.port}", "opaque": {"thoughtSignature": "b3du"}}
    foreign = {"provider": "other", "opaque": {"secret": "foreign"}}
    blocks = [Text(""), Text("x"), Text("", **own), Text("y", **foreign), Reasoning("r", **own), PNG]
    blocks += [Reasoning("r", **foreign), Citation("https://a.example", **foreign), ServerToolCall("find", **foreign)]
    rng = random.Random(1)
    for _ in range(60):
        history = []
        for step in range(rng.randrange(7)):
            calls = [ToolCall("f", id=f"{step}:{n}", **rng.choice([own, foreign, {}])) for n in range(rng.randrange(3))]
            said = [Message.assistant(*rng.sample(blocks, rng.randrange(3)), *calls)]
            said += [Message.tool(call, "", *rng.sample([PNG, WAV, TABLE], rng.randrange(2))) for call in calls]
            history += rng.choice([said, said, HI, [Message.user("")], [Message.system("S")]])
        body = await server.ask(history, name)
        assert "foreign" not in json.dumps(body)
        assert await server.ask(history, name) == body


def recorded_request(name: str) -> Json:
    return recording("gemini", name)[0]["request"]


@pytest.mark.parametrize(
    ("first", "followup"),
    [
        ("thinking-tool", "thinking-tool-followup"),
        ("parallel-tools-signature-stream", "parallel-tools-signature-followup"),
    ],
)
async def test_a_recorded_reply_goes_back_as_in_the_recorded_followup(
    server: Server, first: str, followup: str
) -> None:
    exchange, response = recording("gemini", first)
    server.add(response)
    model = Gemini(NEW, base_url=server.origin)
    reply = (await streamed(model))[1] if exchange["stream"] else await model.generate(HI)
    body = await server.ask([*HI, reply, *(Message.tool(call, "done") for call in reply.tool_calls)])
    assert body["contents"][1] == recorded_request(followup)["contents"][1]


async def test_a_foreign_call_is_sent_as_recorded(server: Server) -> None:
    asked = recorded_request("placeholder-signature")["contents"][1]
    call = asked["parts"][0]["functionCall"]
    assert (await server.ask([*HI, *turn(ToolCall(call["name"], call["args"], call["id"]))]))["contents"][1] == asked


async def test_a_picture_and_a_schema_are_sent_as_recorded(server: Server) -> None:
    contents = recorded_request("image")["contents"]
    text, picture = contents[0]["parts"]
    message = Message.user(text["text"], Image.from_bytes(base64.b64decode(picture["inlineData"]["data"])))
    schema = recorded_request("structured-output")["generationConfig"]["responseJsonSchema"]
    body = await server.ask([message], OLD, response_schema=schema)
    assert (body["contents"], body["generationConfig"]["responseJsonSchema"]) == (contents, schema)
