"""What a model sees of a server's tools and results."""

import base64
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
from mcp import MCPError

from bide import Approve, Reject, Runner, ToolCall
from bide.mcp import McpToolset
from tests.mcp_tools.support import ADD, caller, plain_server, told
from tests.support import answer, requests_of, results_seen

PNG = b"\x89PNG\r\n\x1a\n" + bytes(2**20)
ENCODED = base64.b64encode(PNG).decode()
FILESYSTEM = shutil.which("mcp-server-filesystem", path=Path(sys.prefix, "npm/node_modules/.bin"))


def entry(name, **schema):
    return {"name": name, "inputSchema": {"type": "object"} | schema}


def text(words):
    return {"type": "text", "text": words}


def echo(name, arguments):
    return {"content": [text(f"{name} {json.dumps(arguments)}")]}


async def listed(toolset):
    await Runner(agent := caller(toolset), store="memory").run("Go.")
    return {tool.name: tool for tool in requests_of(agent)[0].tools}


async def test_names_that_providers_refuse_are_replaced_on_every_page(serve, opened):
    names = ["a.b", "a_b", "files/read", "查询", "删除", "9lives", "x" * 64, "x" * 99, "transfer_to_agent"]
    pages = [[entry(name) for name in names[:4]], [], [entry(name) for name in names[3:]]]
    toolset = opened(serve(server=plain_server(pages, echo)))
    for each in (toolset, toolset.prefixed("shop")):
        local = list(await listed(each))
        assert all(re.fullmatch(r"[A-Za-z_][\w-]{0,63}", name, re.ASCII) for name in local)
        assert await told(each, *map(ToolCall, local)) == [f"{name} {{}}" for name in names]
    assert local[1:3] == ["shop_a_b", "shop_files_read"]


async def test_a_broken_tool_is_left_out_and_a_sloppy_one_is_mended(serve, opened, caplog):
    broken = [
        entry("bad_type", properties={"a": {"type": "text"}}),
        entry("dangling", properties={"a": {"$ref": "#/$defs/gone"}}),
        entry("no_object", type="string"),
        entry("list_for_properties", properties=[1]),
        entry("number_for_branches", properties={"a": {"anyOf": 1}}),
        {"name": "text_for_schema", "inputSchema": "none"},
    ]
    sloppy = [
        {"name": "bare"},
        entry("bad_output") | {"outputSchema": 7},
        entry("letters", properties={"a": {"type": "string", "pattern": r"^\p{L}+$"}, "b": {"type": "array"}}),
        entry("either", anyOf=[{"required": ["a"]}, {"required": ["b"]}]),
    ]
    toolset = opened(serve(server=plain_server([[*broken, None, *sloppy]], echo)))
    tools = await listed(toolset)
    assert list(tools) == [each["name"] for each in sloppy]
    assert all(f"'{each['name']}' of MCP server" in caplog.text for each in broken)
    assert tools["bare"].schema == {"type": "object", "properties": {}}
    assert tools["letters"].schema["properties"]["b"] == {"type": "array", "items": {}}
    assert "anyOf" not in tools["either"].schema
    letters, either = await told(toolset, ToolCall("letters", {"a": "x"}), ToolCall("either"))
    assert letters == 'letters {"a": "x"}' and "not valid" in either


async def test_arguments_go_as_the_model_wrote_them(serve, opened):
    properties = {"ctx": {}, "self": {}, "arguments": {}, "enabled": {"type": "boolean", "default": True}}
    toolset = opened(serve(server=plain_server([[entry("patch", properties=properties)]], echo)))
    arguments = {"ctx": 1, "self": None, "arguments": [2]}
    assert await told(toolset, ToolCall("patch", arguments)) == [f"patch {json.dumps(arguments)}"]
    assert (await listed(toolset))["patch"].schema["properties"] == properties


async def test_results(serve, opened):
    image = {"type": "image", "data": ENCODED, "mimeType": "image/png"}
    blob = {"uri": "file:///a%20b.pdf", "blob": "JVBERi0x", "mimeType": "application/pdf"}
    cases = [
        ([text("a"), text("b")], None, "a\nb"),
        ([], None, ""),
        ([], {"n": 1}, '{"n":1}'),
        ([text('{\n "n": 1\n}')], {"n": 1}, '{"n":1}'),
        ([text("1"), text("b")], {"result": ["1", "b"]}, '["1","b"]'),
        ([text("007")], {"content": "007"}, "007"),
        ([text("Found one.")], {"ids": [7]}, 'Found one.\n{"ids": [7]}'),
        ([{"type": "resource", "resource": {"uri": "note://1", "text": "Hi"}}], None, "[note://1]\nHi"),
        ([{"type": "resource_link", "uri": "note://1", "name": "Note"}], None, "[Note](note://1)"),
        ([image | {"data": "!"}], None, "[image that could not be read]"),
        ([text("See"), image], {"content": [image]}, "See\n[image image/png]"),
        ([{"type": "audio", "data": "UklGRg==", "mimeType": "audio/wav"}], None, "[audio audio/wav]"),
        ([{"type": "resource", "resource": blob}], None, "[file a b.pdf]"),
    ]

    def result(name, arguments):
        content, data, _ = cases[arguments["case"]]
        return {"content": content, "structuredContent": data}

    toolset = opened(serve(sessions=True, server=plain_server([[entry("get")]], result)))
    agent = caller(toolset, [ToolCall("get", {"case": case}) for case in range(len(cases))])
    await Runner(agent, store="memory").run("Go.")
    assert results_seen(agent) == [expected for *_, expected in cases]
    results = [result for message in requests_of(agent)[-1].messages for result in message.tool_results]
    assert [media.data for result in results for media in result.media] == [PNG, b"RIFF", b"%PDF-1"]


async def test_a_servers_errors_are_error_results(serve, opened):
    def result(name, arguments):
        if name == "raises":
            raise MCPError(-32000, "Out of stock")
        return {"content": [text("No such order.")], "isError": True}

    toolset = opened(serve(server=plain_server([[entry("reports"), entry("raises")]], result)))
    done = await Runner(caller(toolset, ToolCall("reports"), ToolCall("raises")), store="memory").run("Go.")
    results = [(result.text, result.is_error) for message in done.messages for result in message.tool_results]
    assert results == [("No such order.", True), ("Error: Out of stock", True)]


@pytest.mark.parametrize("confirm", [True, ["add"], lambda args: args["a"] == 1, None])
async def test_a_call_waits_for_approval_on_another_connection(http, opened, store, confirm):
    toolset = opened(http, confirm=confirm) if confirm else opened(http).confirmed(only=["add"])
    toolset = toolset.filtered(["add"]).prefixed("shop")
    agent = caller(toolset, ToolCall("shop_add", ADD.arguments))
    async with Runner(agent, store=store) as runner:
        paused = await runner.run("Go.")
    assert http.calls == []
    await answer(runner, paused, Approve({"a": 1, "b": 9}))
    assert results_seen(agent)[0].endswith("\n10")
    assert [tool.name for tool in requests_of(agent)[0].tools] == ["shop_add"]


async def test_a_misspelt_name_in_confirm_is_warned_of(http, opened, caplog):
    await told(opened(http, confirm=["ad"]))
    assert "has no tool 'ad'" in caplog.text


@pytest.mark.skipif(not FILESYSTEM, reason="needs @modelcontextprotocol/server-filesystem in .venv/npm: see .ci/run")
async def test_the_reference_filesystem_server(tmp_path):
    (folder := tmp_path / "files").mkdir()
    (folder / "dot.png").write_bytes(PNG)
    note, missing = str(folder / "说明.txt"), str(folder / "missing.txt")
    agent = caller(
        McpToolset(command=FILESYSTEM, args=[folder], confirm=["write_file"]),
        ToolCall("write_file", {"path": missing, "content": ""}),
        ToolCall("write_file", {"path": note, "content": "你好\n"}),
        ToolCall("read_text_file", {"path": note}),
        ToolCall("read_media_file", {"path": str(folder / "dot.png")}),
        ToolCall("read_text_file", {"path": missing}),
    )
    async with Runner(agent, store="memory") as runner:
        result = await runner.run("Go.")
        for decision in (Reject(), Approve()):
            result = await runner.resume(result.run_id, {result.interrupts[0].id: decision})
    *_, read, image, failed = [each for message in result.messages for each in message.tool_results]
    assert (read.text, image.text, image.media[0].data) == ("你好\n", "[image image/png]", PNG)
    assert failed.is_error and "ENOENT" in failed.text
