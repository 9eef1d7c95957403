import base64
import copy
import gzip
import pickle
from pathlib import Path

import msgspec
import pytest
from rich.pretty import pretty_repr

from bide import Message, ToolCall, UsageError
from bide.messages import Audio, Citation, File, Image, Reasoning, ServerToolCall, ServerToolResult, Text, Video

PNG = b"\x89PNG\r\n\x1a\n\0\0\0\rIHDR" + bytes(17) + b"\xfb\xff\xfe\xfb\xff"
JPEG = b"\xff\xd8\xff\xe0\0\x10JFIF\0" + bytes(9)
WAV = b"RIFF\x24\0\0\0WAVEfmt " + bytes(28)
MP4 = b"\0\0\0\x18ftypmp42\0\0\0\0mp42isom"
PDF = b"%PDF-1.4\n1 0 obj\n<<>>\nendobj\n%%EOF\n"
TABLE = "name;city\r\nZoë;Köln\r\n"


@pytest.fixture
def saved(tmp_path):
    def save(name, data):
        (tmp_path / name).write_bytes(data)
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    ("block", "name", "data", "media_type", "kind"),
    [
        (Image, "猫.png", PNG, "image/png", "image"),
        (Image, "really a jpeg.PNG", JPEG, "image/jpeg", "image"),
        (Image, "no suffix", PNG, "image/png", "image"),
        (Image, "animated.png", PNG[:33] + b"\0\0\0\x08acTL" + bytes(12), "image/png", "image"),
        (Image, "logo.svg", b"<svg/>", "image/svg+xml", "file"),
        (Audio, "a.wav", WAV, "audio/wav", "audio"),
        (Audio, "voice.mp4", MP4, "audio/mp4", "audio"),
        (Video, "clip.mp4", MP4, "video/mp4", "video"),
        (File, "a.pdf", PDF, "application/pdf", "file"),
        (File, "really a pdf.txt", PDF, "application/pdf", "file"),
        (File, "really a picture.csv", PNG, "image/png", "image"),
        (File, "a.csv.gz", gzip.compress(b"a,b", mtime=0), "application/gzip", "file"),
        (File, "health.csv", b"BMI,age\n22,30\n", "text/csv", "file"),
        (File, "cars.md", b"BMW and others\n", "text/markdown", "file"),
        (File, "NOTES", b"ID3 tags are at the start.\n", "text/plain", "file"),
        (File, "really a table.xls", b"a\tb\n1\t2\n", "text/plain", "file"),
        (File, "a.json", b'{"a": 1}', "application/json", "file"),
        (File, "padded.txt", b"A fixed-width export\0\n", "text/plain", "file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_content_decides_the_type_and_then_the_name(saved, block, name, data, media_type, kind):
    media = block.from_path(saved(name, data))
    assert (media.media_type, media.kind, media.data, media.name) == (media_type, kind, data, name)
    assert media == block.from_bytes(bytearray(data), name=name)


def test_a_path_is_read_at_once_and_may_begin_at_home(saved, monkeypatch):
    path = saved("cat.png", PNG)
    monkeypatch.setenv("HOME", str(path.parent))
    monkeypatch.setenv("USERPROFILE", str(path.parent))
    image = Image.from_path("~/cat.png")
    path.unlink()
    assert image.data == PNG


@pytest.mark.parametrize(
    ("given", "used"), [("Image/JPG; q=1", "image/jpeg"), ("application/octet-stream", "image/png")]
)
def test_a_given_type_wins_unless_it_says_nothing(given, used):
    assert Image.from_bytes(PNG, given).media_type == used


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("name", ["a.csv", "a.md"])
def test_unicode_text_becomes_utf8_and_is_otherwise_unchanged(saved, name, encoding):
    file = File.from_path(saved(name, TABLE.encode(encoding)))
    assert (file.is_text, file.data) == (True, TABLE.encode())


@pytest.mark.parametrize(
    ("text", "encoding"),
    [(TABLE, "cp1252"), ("BMI;Größe", "cp1252"), ("姓名,城市", "gbk"), ("Привет мир", "utf-16-le")],
)
def test_other_encodings_are_not_guessed_but_can_be_named(saved, text, encoding):
    path = saved("a.csv", text.encode(encoding))
    with pytest.raises(UsageError, match=r"'a\.csv' holds no text in Unicode.*charset="):
        File.from_path(path)
    assert File.from_path(path, f"text/csv; charset={encoding}") == File("text/csv", text.encode(), name="a.csv")


def test_an_unknown_binary_format_needs_its_type():
    with pytest.raises(UsageError, match=r"no known format.*media_type"):
        File.from_bytes(b"\x01\0\x02\x03")
    for media_type in "application/x-own", "application/octet-stream":
        assert File.from_bytes(b"\x01\0\x02\x03", media_type).media_type == media_type


@pytest.mark.parametrize(
    ("block", "url", "media_type", "name"),
    [
        (Image, "https://example.com/a%20b.JPG?size=2#top", "image/jpeg", "a b.JPG"),
        (Image, "https://example.com/a.webp", "image/webp", "a.webp"),
        (Image, "https://example.com/photo.html", "", "photo.html"),
        (Audio, "gs://bucket/talk.flac", "audio/flac", "talk.flac"),
        (Video, "https://example.com/watch?v=1", "", "watch"),
        (File, "https://example.com/a.pdf", "application/pdf", "a.pdf"),
        (File, "https://example.com/a.csv.gz", "", "a.csv.gz"),
    ],
)
def test_a_url_is_kept_for_the_provider(block, url, media_type, name):
    assert block.from_url(f" {url}\n") == block(media_type, url=url, name=name)


@pytest.mark.parametrize(
    "url",
    [
        f"data:image/png;base64,{base64.b64encode(PNG).decode()}",
        f"data:image/png;base64,{base64.encodebytes(PNG).decode()}",
        f"data:;base64,{base64.urlsafe_b64encode(PNG).decode().rstrip('=')}",
        f"DATA:application/octet-stream;base64,{base64.b64encode(PNG).decode().replace('+', '%2B')}",
    ],
    ids=["plain", "wrapped", "url-safe", "quoted"],
)
def test_a_data_url_becomes_data(url):
    assert Image.from_url(url) == Image("image/png", PNG)


@pytest.mark.parametrize("url", ["data:,caf%C3%A9 #1", "data:text/plain;charset=ISO-8859-1,caf%E9 #1"])
def test_a_data_url_may_hold_text(url):
    assert File.from_url(url) == File("text/plain", "café #1".encode())


@pytest.mark.parametrize(
    ("mistake", "complaint"),
    [
        (lambda: Image.from_path("absent.png"), "'absent.png' can't be read"),
        (lambda: Image.from_path("."), "can't be read"),
        (lambda: Image.from_bytes(b"", name="a.png"), "'a.png' is empty"),
        (lambda: Image.from_bytes("cat.png"), "See from_path"),
        (lambda: Image.from_bytes(PDF, name="scan.png"), "'scan.png' is application/pdf, so no image"),
        (lambda: Image.from_bytes(b"words"), "no known format"),
        (lambda: Image.from_bytes(PNG, "png"), "type/subtype"),
        (lambda: Video.from_bytes(WAV), "so no video"),
        (lambda: File.from_bytes(b"\xef\xbb\xbf"), "holds no text"),
        (lambda: File.from_bytes(b"a", "text/plain; charset=klingon"), "klingon"),
        (lambda: Image.from_url(Path("cat.png")), "use from_path"),
        (lambda: Image.from_url("file://host/cat.png"), "use from_path"),
        (lambda: Image.from_url(r"C:\cat.png"), "use from_path"),
        (lambda: Image.from_url("https://[broken"), "no URL"),
        (lambda: Image.from_url("data:image/png;base64,iVBO...Rw=="), "damaged"),
        (lambda: Image("cat.png"), "from_path"),
        (lambda: Message.user(PNG), "not a bytes"),
    ],
)
def test_a_mistake_is_named(mistake, complaint):
    with pytest.raises(UsageError, match=complaint):
        mistake()


def test_the_size_is_limited(saved, monkeypatch):
    monkeypatch.setattr("bide.blocks.MAX_MEDIA_BYTES", len(PNG))
    assert Image.from_path(saved("fits.png", PNG)).data == PNG
    with pytest.raises(UsageError, match=r"'large\.png' is over 100 MiB"):
        Image.from_path(saved("large.png", PNG + b"\0"))


def test_every_block_survives_json_pickling_and_copying():
    call = ToolCall("look", {"at": [1]}, "c1", provider="p", opaque={"signature": "s"})
    media = [Image.from_bytes(PNG, name="bad\udcff.png"), Audio.from_bytes(WAV), Video.from_url("gs://b/a.mp4")]
    served = [ServerToolCall("search", {"q": "x"}, "s1"), ServerToolResult("s1", "search", "y"), Citation("u", "t")]
    messages = [
        Message.user("Look", *media, File.from_bytes(PDF)),
        Message.assistant(Reasoning("Hm", provider="p", opaque="s"), *served, call, ToolCall.parse("look", "{")),
        Message.tool(call, "Seen", *media, is_error=True),
    ]
    assert msgspec.json.decode(msgspec.json.encode(messages), type=list[Message]) == messages
    assert pickle.loads(pickle.dumps(messages)) == copy.deepcopy(messages) == messages
    assert messages[2].media == media


def test_a_plain_block_is_stored_small():
    assert msgspec.json.encode(Text("Hi")) == b'{"type":"text","text":"Hi"}'


@pytest.mark.parametrize("show", [repr, str, pretty_repr])
def test_neither_data_nor_a_signed_url_is_shown(show):
    assert show(Image.from_bytes(PNG, name="a.png")) == "Image(media_type='image/png', bytes=38, name='a.png')"
    signed = Image.from_url("https://me:secret@example.com/secret/a.png?signature=secret")
    assert "example.com" in show(signed) and "secret" not in show(Message.user(signed))
    assert signed.label == "[image a.png]"


@pytest.mark.parametrize(
    "text", ["{", "[1]", "null", '{"a": 1} x', '{"a":' + "[" * 150 + "]" * 150 + "}", "[" * 99999], ids=range(6)
)
def test_arguments_that_are_no_storable_object_are_kept_as_malformed(text):
    assert ToolCall.parse("f", text, "1") == ToolCall("f", {}, "1", malformed=text)
