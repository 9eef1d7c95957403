import asyncio

import pytest

from bide import (
    Approve,
    ArtifactTooLarge,
    Context,
    File,
    Image,
    Middleware,
    MissingArtifact,
    ReplayMismatch,
    Runner,
    SessionNotFound,
    StoreError,
    ToolCall,
    UsageError,
    tool,
)
from bide.artifacts import MAX_ARTIFACT_BYTES
from bide.compose import Chain
from bide.events import event_from_json
from bide.middleware import LoadArtifacts, SaveUploads
from bide.stores import Folder
from bide.templates import PromptTemplate
from tests.support import Crash, answer, custom, requests_of, results_seen, scripted

PNG = b"\x89PNG\r\n\x1a\n" + bytes(range(256)) * 20
MEI = {"session_id": "s", "user_id": "mei"}


async def opened(agent, store, **options):
    """A runner, and the artifacts of Mei's session."""
    runner = Runner(agent, store=store, **options)
    await runner.create_session(**MEI)
    return runner, runner.artifacts(**MEI)


async def journal(store, run_id):
    return b"".join((await store.load(run_id)).batches)


async def test_each_save_makes_a_version_and_a_delete_takes_all(store):
    _, files = await opened(scripted(), store)
    assert [await files.save("a.txt", text) for text in ("一", "")] == [1, 2]
    await files.save("cat", Image.from_bytes(PNG))
    assert ((await files.load("a.txt")).text, (await files.load("a.txt", 1)).text) == ("", "一")
    assert (await files.load("cat")).as_media() == Image.from_bytes(PNG, name="cat")
    assert [(f.name, f.version, f.media_type) for f in await files.list()] == [
        ("a.txt", 2, "text/plain"),
        ("cat", 1, "image/png"),
    ]
    assert [(file.version, file.size) for file in await files.versions("a.txt")] == [(1, 3), (2, 0)]
    assert await files.load("a.txt", 3) is None
    for _ in range(2):
        await files.delete("a.txt")
    assert (await files.load("a.txt"), await files.versions("a.txt")) == (None, [])


@pytest.mark.parametrize(
    "arguments",
    [
        *((name, "x") for name in ("", "a/b", "a\\b", "..", "user:", "user:../a", "a\0", "x" * 257, None)),
        ("a", 5),
        ("a", File.from_url("https://example.com/a.pdf")),
        ("a", b"x", "text/plain\r\nSet-Cookie: a"),
    ],
)
async def test_bad_arguments_are_refused(arguments):
    _, files = await opened(scripted(), "memory")
    with pytest.raises(UsageError):
        await files.save(*arguments)


@pytest.mark.parametrize(("unit", "size"), [(b"x", 1), ("x", 1), ("é", 2)])
def test_too_much_is_refused_before_the_store_is_reached(unit, size):
    with pytest.raises(ArtifactTooLarge, match="32 MiB"):
        Runner(scripted(), store="memory").artifacts("s").save("a", unit * (MAX_ARTIFACT_BYTES // size + 1))


async def test_user_files_span_that_users_sessions_in_that_tenant(store):
    runner, files = await opened(scripted(), store)
    await files.save("user:card", "Mei's")
    await files.save("draft", "This session's")
    for session_id, user_id in ("s2", "mei"), ("s3", "bo"), ("s4", None):
        await runner.create_session(session_id, user_id=user_id)
    await runner.scoped("acme").create_session(**MEI)
    for same in runner.artifacts("s2"), runner.artifacts(user_id="mei"):
        assert [file.name for file in await same.list()] == ["user:card"]
    for other in runner.artifacts("s3"), runner.artifacts("s4"), runner.scoped("acme").artifacts(**MEI):
        assert (await other.list(), await other.load("user:card"), await other.load("draft")) == ([], None, None)
    with pytest.raises(UsageError, match="needs a user_id"):
        await runner.artifacts("s4").save("user:card", "Nobody's")
    with pytest.raises(UsageError, match="Give a session_id"):
        await runner.artifacts(user_id="mei").save("draft", "No session's")


@pytest.mark.parametrize("session_id", ["s", "missing"])
async def test_another_users_session_is_refused_like_one_that_is_missing(store, session_id):
    runner, _ = await opened(scripted(), store)
    files = runner.artifacts(session_id, user_id="bo")
    for call in files.save("a", "x"), files.load("a"), files.list(), files.versions("user:a"), files.delete("a"):
        with pytest.raises(SessionNotFound):
            await call


async def test_files_go_with_their_session_and_their_user(store):
    async def write(ctx, input):
        await ctx.artifacts.save("draft", "x")
        await ctx.artifacts.save("user:card", "x")

    runner = Runner(custom(write), store=store)
    ids = [(await runner.run("Go", session_id=id, user_id="mei")).session_id for id in ("s", None, "kept")]

    async def counts():
        return [len(await store.list_files(Folder("mei", id))) for id in (*ids, None)]

    await runner.delete_session("s")
    assert await counts() == [0, 1, 1, 3]
    await runner.prune()
    assert await counts() == [0, 0, 1, 3]
    assert (await runner.artifacts("kept", user_id="mei").load("draft")).text == "x"
    await runner.delete_user("mei")
    assert await counts() == [0, 0, 0, 0]


async def test_a_save_that_races_with_the_erasure_leaves_nothing(store, monkeypatch):
    runner, files = await opened(scripted(), store)
    save_file = store.save_file

    async def late(*arguments):
        await runner.delete_session("s")
        return await save_file(*arguments)

    monkeypatch.setattr(store, "save_file", late)
    with pytest.raises(SessionNotFound):
        await files.save("a", "x")
    assert await store.list_files(Folder("mei", "s")) == []


async def test_a_replay_saves_nothing_again_and_sees_what_it_first_saw(store):
    async def edit(ctx: Context) -> str:
        """Edit."""
        files = ctx.artifacts
        old, absent, listed = await asyncio.gather(files.load("in"), files.load("later"), files.list())
        version = await files.save("out", old.text.upper())
        await files.delete("junk")
        ctx.interrupt("Go on?")
        return f"{old.text} {absent} {len(listed)} {version}"

    runner, files = await opened(scripted(ToolCall("edit"), "Done.", tools=[edit]), store)
    await files.save("in", "first draft")
    paused = await runner.run("Go", **MEI)
    assert b"first draft" not in (await journal(store, paused.run_id)).lower()
    for name in "in", "later", "junk":
        await files.save(name, "newer")
    await answer(runner, paused, "yes")
    assert results_seen(runner.root) == ["first draft None 1 1"]
    assert {file.name: file.version for file in await files.list()} == {"in": 2, "junk": 1, "later": 1, "out": 1}
    changes = [event async for event in runner.events(paused.run_id) if event.type == "artifact_changed"]
    assert [(event.name, event.version) for event in changes] == [("out", 1), ("junk", None)]
    assert event_from_json(changes[0].to_json()) == changes[0]


@pytest.mark.parametrize("failure", [Crash, StoreError])
async def test_a_save_that_never_reported_back_makes_one_version(store, monkeypatch, failure):
    async def write(ctx, input):
        return await ctx.artifacts.save("a", "x")

    async def dying(*arguments):
        await save_file(*arguments)
        raise failure

    runner, files = await opened(custom(write), store)
    save_file = store.save_file
    with monkeypatch.context() as patch, pytest.raises(failure):
        patch.setattr(store, "save_file", dying)
        await runner.run("Go", run_id="r", **MEI)
    assert (await runner.info("r")).status == "crashed"
    assert (await runner.resume("r")).output == len(await files.versions("a")) == 1


async def test_code_that_deletes_what_it_loaded_can_be_replayed(store):
    async def move(ctx, input):
        old = await ctx.artifacts.load("a")
        await ctx.artifacts.delete("a")
        await ctx.artifacts.save("a", "other")
        ctx.interrupt("Go on?")
        return old.text

    runner, files = await opened(custom(move), store)
    await files.save("a", "first")
    assert (await answer(runner, await runner.run("Go", **MEI), "yes")).output == "first"


async def test_a_replay_never_takes_another_file_for_the_one_that_was_deleted(store):
    async def read(ctx, input):
        old = await ctx.artifacts.load("a")
        ctx.interrupt("Go on?")
        return old.text

    runner, files = await opened(custom(read), store)
    await files.save("a", "first")
    paused = await runner.run("Go", **MEI)
    await files.delete("a")
    await files.save("a", "other")
    with pytest.raises(ReplayMismatch, match="version 1 of the artifact 'a'"):
        await answer(runner, paused, "yes")
    await files.delete("a")
    await files.save("a", "first")
    assert (await runner.resume(paused.run_id)).output == "first"


async def test_nodes_hooks_and_inner_agents_share_the_files(store):
    async def log(ctx, call):
        await ctx.artifacts.save("log", call.name)

    @tool(confirm=True)
    def pay() -> str:
        """Pay."""
        return "Paid."

    async def first(text: str, ctx: Context) -> str:
        await ctx.artifacts.save("brief.md", "Be {brief}.")
        return text

    options = {"instruction": "{artifact.brief.md}", "middleware": [Middleware(before_tool=log)]}
    inner = scripted(ToolCall("pay"), "Done.", tools=[pay], **options)
    runner, files = await opened(Chain("flow").append(first).append(inner).compile(), store)
    await answer(runner, await runner.run("Go", **MEI), Approve())
    assert requests_of(inner)[-1].instruction == "Be {brief}."
    assert {file.name: file.version for file in await files.list()} == {"brief.md": 1, "log": 1}


async def test_an_instruction_names_the_artifact_that_it_lacks(store):
    agent = scripted("Hi.", instruction="{artifact.user:style}|{artifact.no.txt?}|{{artifact.a}}|{artifact.a + 1}")
    runner, files = await opened(agent, store)
    with pytest.raises(MissingArtifact, match=r"artifact\.user:style"):
        await runner.run("Go", run_id="r", **MEI)
    await files.save("user:style", "Terse")
    await runner.resume("r")
    assert requests_of(agent)[0].instruction == "Terse||{artifact.a}|{artifact.a + 1}"
    assert PromptTemplate("{artifact.a}").format()[0].text == "{artifact.a}"


async def test_an_instruction_cannot_write():
    runner, _ = await opened(scripted(instruction=lambda ctx: ctx.artifacts.save("a", "x")), "memory")
    with pytest.raises(UsageError, match="read-only"):
        await runner.run("Go", **MEI)


def load(*names, **more):
    return ToolCall("load_artifacts", {"artifact_names": list(names), **more})


async def test_the_model_sees_what_it_loads_until_the_next_turn(store):
    replies = [load("notes", "cat", "blob"), load("notes", version=1)], load("../nope"), "Read.", "Hello."
    agent = scripted(*replies, middleware=[LoadArtifacts(max_chars=6)])
    runner, files = await opened(agent, store)
    for name, content in ("notes", "old"), ("notes", "secret plans"), ("cat", PNG), ("blob", b"\0\1"):
        await files.save(name, content)
    result = await runner.run("Read them", **MEI)
    await runner.run("Hi", **MEI)
    first, second, third, later = requests_of(agent)
    assert '["blob", "cat", "notes"]' in first.instruction
    shown = second.messages[-1]
    assert "secret\n[Cut after 6 of 12" in shown.text and "version 1:\nold" in shown.text
    assert "can't be shown" in shown.text and [media.data for media in shown.media] == [PNG]
    assert third.messages[: len(second.messages)] == second.messages and "Not found" in third.messages[-1].text
    assert "secret" not in str(later.messages) and b"secret" not in await journal(store, result.run_id)


@pytest.mark.parametrize("order", [1, -1])
async def test_an_upload_is_saved_once_and_replaced_by_a_note(store, order):
    agent = scripted(load("user_.._cat.png"), "A cat.", "Yes.", middleware=[SaveUploads(), LoadArtifacts()][::order])
    runner, files = await opened(agent, store)
    linked = Image.from_url("https://example.com/dog.png")
    await runner.run(["What is it?", Image.from_bytes(PNG, name="user:../cat.png"), linked], **MEI)
    await runner.run("Sure?", **MEI)
    assert [(file.name, file.version) for file in await files.list()] == [("user_.._cat.png", 1)]
    for request in requests_of(agent):
        [asked] = [message for message in request.messages if "What is it?" in message.text]
        assert "artifact user_.._cat.png, version 1" in asked.text and asked.media == [linked]
    assert requests_of(agent)[1].messages[-1].media[0].data == PNG
