"""What replies in OpenAI's two protocols share."""

import base64

from msgspec import Struct

from bide.messages import Citation
from bide.models.failures import garbled


class TokenDetails(Struct):
    cached_tokens: int | None = None
    reasoning_tokens: int | None = None


class Source(Struct):
    """An annotation of a reply's text."""

    url: str | None = None
    title: str | None = None
    filename: str | None = None
    file_id: str | None = None
    content: str | None = None
    start_index: int | None = None
    end_index: int | None = None

    def citation(self, text: str, provider: str) -> Citation:
        url, span = self.url or "", text[self.start_index or 0 : self.end_index or 0]
        # OpenAI marks the link that it wrote into the text, which claims nothing.
        claim = "" if url and url in span else span
        title = self.title or self.filename or self.file_id or ""
        return Citation(url, title, self.content or "", claim, provider=provider)


def decoded(pieces: list[str]) -> bytes:
    """The bytes of model-made media. Each piece is base64 by itself."""
    try:
        if data := b"".join([base64.b64decode(piece, validate=True) for piece in pieces]):
            return data
    except ValueError:
        pass
    raise garbled("its image or audio is not in base64")
