"""Content blocks, of which messages are made."""

import json
import os
from pathlib import Path, PurePosixPath
from typing import Any, ClassVar, Literal, Self
from urllib.parse import unquote, urlsplit

import msgspec
from msgspec import Struct

from bide.errors import UnstorableValue, UsageError
from bide.values import MAX_DEPTH, check_plain, scrub

MAX_MEDIA_BYTES = 100 * 2**20
MediaKind = Literal["image", "audio", "video", "file"]
_KINDS: dict[str, MediaKind] = {"image": "image", "audio": "audio", "video": "video"}
_TEXT_SUFFIXES = ("/json", "/xml", "+json", "+xml", "/javascript", "/yaml", "/x-sh")
_decode_arguments = msgspec.json.Decoder(dict[str, Any]).decode


class _Block(Struct, frozen=True, omit_defaults=True, repr_omit_defaults=True, tag_field="type"):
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
    arguments: dict[str, Any] = {}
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
    arguments: dict[str, Any] = {}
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
        return cls.from_bytes(data, media_type, scrub(Path(path).name))

    @classmethod
    def from_bytes(cls, data: bytes, media_type: str = "", name: str = "") -> Self:
        """Without `media_type`, the content and the name decide."""
        import filetype

        what = repr(name) if name else "The data"
        if not isinstance(data, bytes | bytearray | memoryview):
            raise UsageError(f"from_bytes takes bytes, not a {type(data).__name__}. See from_path and from_url.")
        if not 0 < len(data := bytes(data)) <= MAX_MEDIA_BYTES:
            raise UsageError(f"{what} is {'over 100 MiB. Give its URL instead' if data else 'empty'}.")
        # Pictures from the web are often misnamed, while a table that begins with "BM" only looks like a bitmap.
        named = _type_of_name(name)
        by_name_first = cls._kind == "file" and _is_text(named)
        media_type = media_type or (not by_name_first and filetype.guess_mime(data)) or named
        media_type = cls._fitting(media_type or "text/plain", what)
        return cls(media_type, _as_utf8(data, what) if _is_text(media_type) else data, name=name)

    @classmethod
    def from_url(cls, url: str, media_type: str = "") -> Self:
        """The provider fetches it. bide never does."""
        parts = urlsplit(url := url.strip())
        if parts.scheme == "data":
            from urllib.request import urlopen

            try:
                with urlopen(url) as response:
                    return cls.from_bytes(response.read(), media_type or response.headers.get_content_type())
            except ValueError as error:
                raise UsageError(f"The data URL can't be used: {error}") from None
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
            raise UsageError(f"{what} is no {cls._kind} of a known format. Use File, or pass its media_type.")
        return f"{kind}/{ {'x-wav': 'wav', 'x-flac': 'flac', 'jpg': 'jpeg'}.get(format, format) }"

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


def _type_of_name(name: str) -> str:
    import mimetypes

    # Python's own table, since the machine's differs from one to the next.
    return mimetypes.MimeTypes().guess_type(f"./{name}", strict=False)[0] or ""


def _is_text(media_type: str) -> bool:
    return media_type.startswith("text/") or media_type.endswith(_TEXT_SUFFIXES)


def _as_utf8(data: bytes, what: str) -> bytes:
    try:
        return data.decode(json.detect_encoding(data)).encode()
    except UnicodeError:
        raise UsageError(
            f"{what} is neither Unicode text nor of a known format. Save it as UTF-8, or pass its media_type."
        ) from None
