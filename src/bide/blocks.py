"""Content blocks, of which messages are made."""

import base64
import json
import os
import re
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar, Literal, Self
from urllib.parse import unquote, unquote_to_bytes, urlsplit

import msgspec

from bide.errors import UnstorableValue, UsageError
from bide.values import MAX_DEPTH, Annotatable, check_plain, scrub

MAX_MEDIA_BYTES = 100 * 2**20
MediaKind = Literal["image", "audio", "video", "file"]
_KINDS: dict[str, MediaKind] = {"image": "image", "audio": "audio", "video": "video"}
_TEXT_TYPE = re.compile(r"text/|.*[/+](x-)?(json|ndjson|xml|javascript|yaml|toml|sql|sh)$")
_CONTROL_CHARACTER = re.compile(r"[\0-\x08\x0e-\x1a\x1c-\x1f]")
_FORMATS = {"x-wav": "wav", "x-flac": "flac", "x-aiff": "aiff", "jpg": "jpeg", "apng": "png"}
# Python's table has these only in later versions.
_LATER_TYPES = {".md": "text/markdown", ".m4a": "audio/mp4", ".ogg": "audio/ogg", ".flac": "audio/flac"}
_UNKNOWN = "application/octet-stream"
_decode_arguments = msgspec.json.Decoder(dict[str, Any]).decode


class _Block(Annotatable, frozen=True, omit_defaults=True, repr_omit_defaults=True, tag_field="type"):
    pass


class _Signed(_Block, frozen=True, kw_only=True):
    """A block that a model may write. `opaque` holds signatures and the like, which go back only to `provider`."""

    provider: str = ""
    opaque: Any = None


class Text(_Signed, frozen=True, tag="text"):
    text: str


class Reasoning(_Signed, frozen=True, tag="reasoning"):
    """A model's thinking. The text is empty if the provider keeps it to itself."""

    text: str


class Citation(_Signed, frozen=True, tag="citation"):
    """A source for the text before it. `quote` is from the source, and `claim` is the part of the reply it backs."""

    url: str = ""
    title: str = ""
    quote: str = ""
    claim: str = ""


class ToolCall(_Signed, frozen=True, tag="tool_call"):
    """A model's request to run a tool. If its arguments were no JSON object, `malformed` has what it wrote."""

    name: str
    arguments: dict[str, Any] = msgspec.field(default_factory=dict)
    id: str = ""
    malformed: str | None = None

    @classmethod
    def parse(cls, name: str, arguments: str, id: str = "", *, provider: str = "", opaque: Any = None) -> Self:
        """Make a call from arguments that are still JSON text. No text means no arguments."""
        try:
            parsed = _decode_arguments(arguments.strip() or "{}")
            if len(arguments) > 2 * MAX_DEPTH:
                check_plain(parsed, name)  # What is nested too deeply might be stored, but not read back.
            return cls(name, parsed, id, provider=provider, opaque=opaque)
        except (msgspec.DecodeError, RecursionError, UnstorableValue):
            return cls(name, {}, id, arguments, provider=provider, opaque=opaque)


class ServerToolCall(_Signed, frozen=True, tag="server_tool_call"):
    """A call that the provider ran itself, such as a web search. It is never run here."""

    name: str
    arguments: dict[str, Any] = msgspec.field(default_factory=dict)
    id: str = ""


class ServerToolResult(_Signed, frozen=True, tag="server_tool_result"):
    """What a `ServerToolCall` gave, as far as the provider shows it."""

    call_id: str
    name: str
    text: str = ""


class BaseMedia(_Signed, frozen=True):
    """Either `data` or a `url`. Make one with `from_path`, `from_bytes` or `from_url`."""

    _kind: ClassVar[MediaKind]
    media_type: str
    data: bytes = b""
    url: str = ""
    name: str = ""

    def __post_init__(self) -> None:
        if type(self.data) is not bytes or bool(self.data) == bool(self.url):
            raise UsageError(f"Make {self._kind} blocks with from_path, from_bytes or from_url, and not of nothing.")

    @classmethod
    def from_path(cls, path: str | os.PathLike[str], media_type: str = "") -> Self:
        """Read the file now, so that a run can be resumed where the file isn't."""
        try:
            with Path(path).expanduser().open("rb") as file:
                data = file.read(MAX_MEDIA_BYTES + 1)
        except OSError as error:
            raise UsageError(f"{os.fspath(path)!r} can't be read: {error.strerror}. Check the path.") from None
        return cls.from_bytes(data, media_type, Path(path).name)

    @classmethod
    def from_bytes(cls, data: bytes, media_type: str = "", name: str = "") -> Self:
        """Without `media_type`, the content and then the name decide. Text is Unicode, or of the type's charset."""
        what = repr(name) if name else "The data"
        if not isinstance(data, bytes | bytearray | memoryview):
            raise UsageError(f"from_bytes takes bytes, not a {type(data).__name__}. See from_path and from_url.")
        if not 0 < len(data := bytes(data)) <= MAX_MEDIA_BYTES:
            raise UsageError(f"{what} is {'over 100 MiB. Give its URL instead' if data else 'empty'}.")
        declared = "" if media_type.partition(";")[0] == _UNKNOWN else media_type
        fitting = cls._fitting(declared or _detected_type(data, name, cls._kind) or media_type, what)
        return cls(fitting, _as_utf8(data, media_type, what) if _is_text(fitting) else data, name=scrub(name))

    @classmethod
    def from_url(cls, url: str, media_type: str = "") -> Self:
        """The provider fetches it. bide never does."""
        if (url := str(url).strip())[:5].lower() == "data:":
            header, _, body = url[5:].partition(",")
            data = _from_base64(unquote(body)) if header.endswith(";base64") else unquote_to_bytes(body)
            return cls.from_bytes(data, media_type or header.removesuffix(";base64"))
        try:
            parts = urlsplit(url)
        except ValueError:
            parts = urlsplit("")
        if parts.scheme in ("", "file") or not parts.netloc:
            raise UsageError(f"{url!r:.100} is no URL that a provider can fetch. For a local file, use from_path.")
        name = PurePosixPath(unquote(parts.path)).name
        # A name such as photo.php says nothing of what is behind it.
        if not media_type and (named := _type_of_name(name)).startswith("" if cls._kind == "file" else cls._kind):
            media_type = named
        return cls(media_type and cls._fitting(media_type, "The URL"), url=url, name=name)

    @classmethod
    def _fitting(cls, media_type: str, what: str) -> str:
        kind, _, format = media_type.lower().partition(";")[0].strip().partition("/")
        if (cls._kind, kind) == ("audio", "video"):  # WebM and MP4 hold either.
            kind = "audio"
        if not format or cls._kind not in ("file", kind):
            advice = "Use File" if format else "Pass its media_type, in the form type/subtype"
            raise UsageError(f"{what} is {media_type or 'of no known format'}, so no {cls._kind} block. {advice}.")
        return f"{kind}/{_FORMATS.get(format, format)}"

    @property
    def kind(self) -> MediaKind:
        """What it holds. A `File` may well hold an image."""
        return "file" if self.is_text else _KINDS.get(self.media_type.partition("/")[0], self._kind)

    @property
    def is_text(self) -> bool:
        """If so, `data` is in UTF-8."""
        return _is_text(self.media_type)

    @property
    def label(self) -> str:
        """What stands for it in text, such as `[image cat.png]`."""
        return f"[{self.kind} {self.name or self.media_type}".rstrip() + "]"

    def __rich_repr__(self) -> list[tuple[str, Any]]:
        # Data is long, and a signed URL is a credential.
        source = ("bytes", len(self.data)) if self.data else ("host", urlsplit(self.url).hostname)
        return [("media_type", self.media_type), source, ("name", self.name)]

    def __repr__(self) -> str:
        return f"{type(self).__name__}({', '.join(f'{name}={value!r}' for name, value in self.__rich_repr__())})"


class Image(BaseMedia, frozen=True, tag="image"):
    _kind = "image"


class Audio(BaseMedia, frozen=True, tag="audio"):
    _kind = "audio"


class Video(BaseMedia, frozen=True, tag="video"):
    _kind = "video"


class File(BaseMedia, frozen=True, tag="file"):
    _kind = "file"


Media = Image | Audio | Video | File


class ToolResult(_Block, frozen=True, tag="tool_result"):
    call_id: str
    name: str
    text: str
    is_error: bool = False
    media: tuple[Media, ...] = ()


Block = Text | Reasoning | Media | ToolCall | ToolResult | ServerToolCall | ServerToolResult | Citation


def media_of(media_type: str, data: bytes = b"", url: str = "", **fields: Any) -> Media:
    """The right block for what a model has made."""
    kinds: dict[str, type[Media]] = {"image": Image, "audio": Audio, "video": Video}
    return kinds.get(media_type.partition("/")[0], File)(media_type, data, url, **fields)


def _detected_type(data: bytes, name: str, kind: MediaKind) -> str:
    import filetype

    named, sniffed = _type_of_name(name), filetype.guess_mime(data)
    # Files are often misnamed, while a table that begins with "BM" only looks like a bitmap.
    is_binary = b"\0" in data[:4096] or (sniffed and not data[:2].isascii())
    is_text = not is_binary or data.startswith((b"\xff\xfe", b"\xfe\xff"))
    if kind == "file" and is_text and "application/pdf" not in (named, sniffed):
        return named if _is_text(named) else "text/plain"
    return sniffed or named


def _type_of_name(name: str) -> str:
    import mimetypes

    # Python's own table, since the machine's differs from one to the next.
    found, compression = mimetypes.MimeTypes().guess_type(f"./{name}", strict=False)
    return "" if compression or found == _UNKNOWN else found or _LATER_TYPES.get(PurePosixPath(name).suffix.lower(), "")


def _is_text(media_type: str) -> bool:
    return bool(_TEXT_TYPE.match(media_type))


def _as_utf8(data: bytes, media_type: str, what: str) -> bytes:
    charset = re.search(r'charset="?([\w.:-]+)', media_type.lower())
    try:
        text = data.decode(charset[1] if charset else json.detect_encoding(data)).removeprefix("\ufeff")
        utf8 = text.encode()
    except (UnicodeError, LookupError):
        text, utf8 = "", b""
    # UTF-16 without a byte order mark can pass for UTF-8 that is full of control characters.
    if len(_CONTROL_CHARACTER.findall(head := text[:4096])) * 4 >= len(head):
        raise UsageError(
            f"{what} holds no text in {charset[1] if charset else 'Unicode'}. Save it as UTF-8, or pass its "
            "media_type, such as 'text/csv; charset=cp1252'."
        )
    return utf8


def _from_base64(text: str) -> bytes:
    bare = "".join(text.split()).rstrip("=")
    try:
        return base64.b64decode(bare + "=" * (-len(bare) % 4), altchars="-_", validate=True)
    except ValueError:
        raise UsageError("The data URL's base64 is damaged.") from None
