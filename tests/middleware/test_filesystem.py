import codecs
import io
import os
import sys
from pathlib import Path

import pytest
from pypdf import PdfWriter
from pypdf.generic import DictionaryObject, NameObject, StreamObject

from bide import Approve, Outcome, Reject, Runner, UsageError
from bide.middleware import Filesystem, LocalBackend, StateBackend
from bide.stores import SQLiteStore
from tests.middleware.calling import call, told
from tests.support import Crash, answer, requests_of, results_seen, scripted


@pytest.fixture
def root(tmp_path: Path) -> Path:
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


@pytest.fixture(params=["state", "local"])
def backend(request, root):
    return StateBackend() if request.param == "state" else LocalBackend(root)


def on_disk(root: Path, **options) -> Filesystem:
    return Filesystem(LocalBackend(root), confirm=False, **options)


def write(path: str, content: str = ""):
    return call("write_file", file_path=path, content=content)


def read(path: str, **options):
    return call("read_file", file_path=path, **options)


def edit(path: str, old: str, new: str, **options):
    return call("edit_file", file_path=path, old_string=old, new_string=new, **options)


async def check(backend, files: dict[str, str], *cases, **options) -> None:
    calls, expected = zip(*cases, strict=True)
    writes = [write(*file) for file in files.items()]
    results = await told(Filesystem(backend, confirm=False, **options), writes, *calls)
    assert results[len(files) :] == list(expected)


async def test_reading_gives_numbered_lines_and_says_how_to_go_on(backend):
    await check(
        backend,
        {"a/b.txt": "one\n二\fstill two\nthree", "empty": "", "long": "x" * 70_000 + "END\nnext"},
        (read("a/b.txt"), "     1\tone\n     2\t二\fstill two\n     3\tthree"),
        (read("./a/b.txt", offset=2, limit=1), "     2\t二\fstill two\n[There is more. Go on with offset=3.]"),
        (read("a/b.txt", offset=4), "The file has only 3 lines."),
        (read("empty"), "The file is empty."),
        (read("none"), "none: No such file or directory."),
        (
            read("long"),
            f"     1\t{'x' * 2000} [The line goes on. Read it with offset=1, limit=1, column=2001.]\n     2\tnext",
        ),
        (read("long", column=69_999), "     1\txxEND\n     2\tnext"),
    )


async def test_an_edit_needs_text_that_is_there_just_once(backend):
    await check(
        backend,
        {"f": "aaa b b"},
        (edit("f", "", "x"), "old_string is empty. To create a file, write it."),
        (
            edit("f", "c", "x"),
            "old_string is not in f. Read the file, and copy the text exactly, without line numbers.",
        ),
        (edit("f", "b", "x"), "old_string is in f 2 times. Add text around it, or set replace_all."),
        (edit("f", "aa", "x"), "old_string is in f 2 times. Add text around it, or set replace_all."),
        (edit("f", "b", r"\1", replace_all=True), "Replaced 2 in f."),
        (read("f"), "     1\taaa \\1 \\1"),
    )


async def test_listing_and_globbing(backend):
    names = ["a.py", "src/b.py", "src/c.ts", "src/[id]/d.py", "node_modules/e.py"]
    await check(
        backend,
        dict.fromkeys(names, ""),
        (call("ls"), "a.py\nnode_modules/\nsrc/"),
        (call("ls", path="src/"), "[id]/\nb.py\nc.ts"),
        (call("ls", path="a.py"), "a.py: Not a directory."),
        (call("glob", pattern="*.py"), "a.py"),
        (call("glob", pattern="**/*.py"), "a.py\nsrc/[id]/d.py\nsrc/b.py"),
        (call("glob", pattern="./src/*.{py,ts}"), "src/b.py\nsrc/c.ts"),
        (call("glob", pattern="[id]/*", path="src"), "src/[id]/d.py"),
        (call("glob", pattern="node_modules/**"), "node_modules/e.py"),
        (call("glob", pattern="lib/*.go"), "No files found."),
        (call("glob", pattern="**/" * 50 + "*a" * 50 + "b"), "No files found."),
        (call("glob", pattern="{a,b}" * 50), "The pattern is not valid: it has over 100 alternatives."),
    )


async def test_grep(backend):
    def grep(pattern, **options):
        return call("grep", pattern=pattern, **{"output_mode": "content"} | options)

    await check(
        backend,
        {"a.py": "one\r\nTwo\r\nthree\r\n", "d/b.md": "two two\n", "long": "x" * 99 + "needle" + "y" * 99},
        (call("grep", pattern="two", ignore_case=True), "a.py\nd/b.md"),
        (grep("e$", output_mode="count"), "a.py:2"),
        (grep("wo", type="markdown"), "d/b.md:1:two two"),
        (grep("wo", glob="*.md"), "d/b.md:1:two two"),
        (grep("wo", path="d"), "d/b.md:1:two two"),
        (grep("Two", path="a.py", context=1), "a.py-1-one\na.py:2:Two\na.py-3-three"),
        (grep("^Two.th", multiline=True), "a.py:2:Two\na.py:3:three"),
        (grep("^$", multiline=True), "No matches found."),
        (grep(".", head_limit=1, offset=1), "a.py:2:Two\n[There is more. Go on with offset=2.]"),
        (grep("needle"), "long:1:…xxxxxxxxxxneedleyyyy…"),
        (grep("x", path="none"), "none: No such file or directory."),
        (grep("("), "The pattern is not valid: missing ), unterminated subpattern at position 0."),
        max_line_chars=20,
    )


async def test_a_catastrophic_regex_is_stopped(root):
    (root / "f").write_text("a" * 100 + "!")
    assert "Stopped after 0.2 seconds" in (await told(on_disk(root, timeout=0.2), call("grep", pattern="(a+)+$")))[0]


async def test_a_huge_file_is_read_in_parts_and_otherwise_left_alone(root):
    (root / "f").write_text("line\n" * 1000)
    files = on_disk(root, max_file_bytes=1000, max_chars=30)
    assert await told(files, read("f", offset=500), call("grep", pattern="line"), edit("f", "line", "x")) == [
        "   500\tline\n   501\tline\n[There is more. Go on with offset=502.]",
        "No matches found.\n[Too large or unreadable, so not searched (1): f]",
        "f is too large for this: the limit is 1000 bytes.",
    ]


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "encoding"), [("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")]
)
async def test_a_changed_file_keeps_its_line_ends_mark_and_mode(root, mark, encoding, end):
    def saved(text):
        return (mark + text.replace("\n", end)).encode(encoding)

    (file := root / "f").write_bytes(saved("一\ntwo\nthree"))
    file.chmod(0o751)
    assert (await told(on_disk(root), read("f"), edit("f", "一\ntwo", "1\n2\n二")))[0].startswith("     1\t一\n")
    assert file.read_bytes() == saved("1\n2\n二\nthree")
    await told(on_disk(root), write("f", "new\n"))
    assert (file.read_bytes(), file.stat().st_mode & 0o777, os.listdir(root)) == (saved("new\n"), 0o751, ["f"])


async def test_mixed_line_ends_stay_as_they_are(root):
    (root / "f").write_bytes(b"a\r\nb\nc\r\nb\r\nc\nd")
    await told(on_disk(root), edit("f", "b\nc", "B\nC\nnew", replace_all=True))
    assert (root / "f").read_bytes() == b"a\r\nB\nC\r\nnew\r\nB\r\nC\r\nnew\nd"


@pytest.mark.parametrize(
    "data", [b"key\0\1\2", "key 中文".encode("gbk"), codecs.BOM_UTF32_LE + "key".encode("utf-32-le")]
)
async def test_what_is_not_unicode_text_is_never_changed_or_shown_without_a_word(root, data):
    (root / "f").write_bytes(data)
    shown, *refusals = await told(on_disk(root), read("f"), edit("f", "key", "x"), write("f", "x"))
    assert "binary" in shown or "not valid UTF-8" in shown
    assert all("is not Unicode text" in each for each in refusals) and (root / "f").read_bytes() == data


async def test_a_write_that_fails_leaves_the_old_file(root, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    (root / "f").write_text("old")
    (root / "locked").touch(0o444)
    monkeypatch.setattr(os, "fsync", full)
    assert await told(on_disk(root), write("f", "new"), write("locked")) == [
        "f: No space left on device.",
        "locked: The file is read-only.",
    ]
    assert (root / "f").read_text() == "old" and sorted(os.listdir(root)) == ["f", "locked"]


async def test_edits_of_one_reply_all_count(backend):
    letters = "abcdefghijklmnop"
    edits = [edit("f", letter, letter.upper()) for letter in letters]
    results = await told(Filesystem(backend, confirm=False), write("f", letters), edits, read("f"))
    assert results[-1].endswith(letters.upper())


async def test_nothing_leads_out_of_the_root(root):
    files = on_disk(root)
    (outside := root.with_name("root-2")).mkdir()
    (outside / "f").write_text("private")
    links = {"folder": outside, "file": "../root-2/f", "dangling": outside / "new", "loop": "loop"}
    for name, target in links.items():
        (root / name).symlink_to(target)
    paths = ["../root-2/f", str(outside / "f"), "folder/f", "folder/new/x", "file", "dangling", "loop/../file", "a\0"]
    calls = [each for path in paths for each in (read(path), write(path, "x"), edit(path, "private", "x"))]
    for folder in ["..", "folder", str(outside)]:
        calls += call("ls", path=folder), call("glob", pattern=f"{folder}/*"), call("grep", pattern=".", path=folder)
    *refusals, listed, found = await told(files, calls, call("glob", pattern="**"), call("grep", pattern="private"))
    assert all("outside the root" in each or each.startswith("loop/../file: ") for each in refusals)
    assert listed in ("loop", "No files found.") and found.startswith("No matches found.")
    assert os.listdir(outside) == ["f"] and (outside / "f").read_text() == "private"


async def test_a_link_made_just_after_the_check_leads_nowhere(root, monkeypatch):
    (outside := root.with_name("outside")).mkdir()
    backend, realpath = LocalBackend(root), os.path.realpath

    def then_link(path):
        real = realpath(path)
        (root / "d").symlink_to(outside)
        return real

    with monkeypatch.context() as patch, pytest.raises(OSError):
        patch.setattr(os.path, "realpath", then_link)
        backend.write(None, "d/f", b"")
    assert not os.listdir(outside)


async def test_links_and_absolute_paths_work_inside_the_root(root):
    (root / "f").write_text("old")
    (root / "link").symlink_to("f")
    (root / "cycle").symlink_to(".")
    results = await told(on_disk(root), edit("link", "old", "new"), read(str(root / "f")), call("glob", pattern="**"))
    assert results[1:] == ["     1\tnew", "f\nlink"] and (root / "link").is_symlink()


async def test_secrets_pipes_and_the_open_store_are_never_opened(root):
    (root / ".env").write_text("KEY=private")
    (root / "alias").symlink_to(".env")
    os.mkfifo(root / "pipe")
    names = [".env", ".ENV", "alias", "pipe", "runs.db", "runs.db-owners"]
    agent = scripted([*map(read, names), call("grep", pattern="private")], "Done.", middleware=[on_disk(root)])
    async with Runner(agent, store=(store := SQLiteStore(root / "runs.db"))) as runner:
        await runner.run("Go.")
    await store.close()
    *refusals, found = results_seen(agent)
    assert [each.split()[-1] for each in refusals] == ["limits."] * 3 + ["file.", "use.", "use."]
    assert found.startswith("No matches found.")


async def test_only_writes_to_a_disk_need_approval(root, store):
    replies = call("ls"), write("f", "a"), edit("f", "a", "b"), "Done."
    async with Runner(scripted(*replies, middleware=[Filesystem(LocalBackend(root))]), store=store) as runner:
        paused = await runner.run("Go.")
        assert paused.interrupts[0].args == {"file_path": "f", "content": "a"} and not os.listdir(root)
        assert (await answer(runner, await answer(runner, paused, Approve()), Reject())).output == "Done."
    assert (root / "f").read_text() == "a"


class Crashing:
    """Dies once, just after writing `data`."""

    def __init__(self, backend, data):
        self.backend, self.data = backend, data
        self.external, self.open, self.walk = backend.external, backend.open, backend.walk

    def write(self, ctx, path, data):
        self.backend.write(ctx, path, data)
        if data == self.data:
            self.data = None
            raise Crash


@pytest.mark.parametrize("data", [b"a", b"aa"])
async def test_a_crash_never_repeats_an_edit(backend, store, data):
    files = Filesystem(Crashing(backend, data), confirm=False)
    agent = scripted(write("f", "a"), edit("f", "a", "aa"), read("f"), "Done.", middleware=[files])
    async with Runner(agent, store=store) as runner:
        with pytest.raises(Crash):
            await runner.run("Go.", run_id="r")
    async with Runner(agent, store=store) as runner:
        result = await runner.resume("r")
        if backend.external and data == b"aa":
            assert result.interrupts[0].kind == "unknown_outcome"
            await answer(runner, result, Outcome("Edited."))
    assert results_seen(agent)[-1] == "     1\taa"


async def test_files_in_state_last_for_the_session(store):
    agent = scripted(write("/a/../f", "x"), write("../g"), "Done.", read("f"), "Done.", middleware=[Filesystem()])
    async with Runner(agent, store=store) as runner:
        first = await runner.run("Write.")
        await runner.run("Read.", session_id=first.session_id)
    assert first.state == {"file:f": "x"} and results_seen(agent)[-1] == "     1\tx"


async def test_tools_can_be_renamed_replaced_and_turned_off():
    def find(pattern: str) -> str:
        return "mine"

    overrides = {"read_file": {"name": "cat", "description": "Show."}, "glob": find, "grep": None}
    files = Filesystem(overrides=overrides, texts={"empty_folder": "空"})
    agent = scripted(call("ls"), "Done.", middleware=[files])
    async with Runner(agent) as runner:
        await runner.run("Go.")
    tools = {each.name: each.description for each in requests_of(agent)[0].tools}
    assert list(tools) == ["ls", "cat", "write_file", "edit_file", "find"] and tools["cat"] == "Show."
    assert results_seen(agent) == ["空"]
    with pytest.raises(UsageError, match="'cat'"):
        Filesystem(overrides={"cat": None})
    with pytest.raises(UsageError, match="LocalBackend"):
        Filesystem(".")


async def test_images_are_shown_if_turned_on(root):
    (root / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + bytes(30))
    assert "turned off" in (await told(on_disk(root), read("a.png")))[0]
    assert await told(on_disk(root, images=True), read("a.png")) == ["[image a.png]"]


def pdf(pages: int) -> bytes:
    writer, file = PdfWriter(), io.BytesIO()
    for number in range(1, pages + 1):
        page, content = writer.add_blank_page(200, 200), StreamObject()
        font = DictionaryObject({NameObject("/Subtype"): NameObject("/Type1")})
        fonts = DictionaryObject({NameObject("/F"): font})
        page[NameObject("/Resources")] = DictionaryObject({NameObject("/Font"): fonts})
        content.set_data(b"BT /F 9 Tf (Text %d) Tj ET" % number)
        page.replace_contents(content)
    writer.write(file)
    return file.getvalue()


async def test_a_pdf_is_read_twenty_pages_at_a_time(root, monkeypatch):
    (root / "a.pdf").write_bytes(pdf(21))
    (root / "bad.pdf").write_bytes(pdf(1)[:100])
    calls = read("a.pdf", pages="21-30"), read("a.pdf"), read("a.pdf", pages="0"), read("bad.pdf")
    last, *refusals, damaged = await told(on_disk(root), *calls)
    assert last == "     1\t[Page 21 of 21]\n     2\tText 21" and "can't be read as a PDF" in damaged
    assert refusals == ["a.pdf has 21 pages. Ask for up to 20 of them, as in pages='1-20'."] * 2
    monkeypatch.setitem(sys.modules, "pypdf", None)
    assert "bide[pdf]" in (await told(on_disk(root), read("a.pdf")))[0]
