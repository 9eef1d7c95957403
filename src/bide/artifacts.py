"""Named, versioned files of a session or a user. The store has their content, and a journal only which version."""

import functools
import hashlib
import re
import secrets
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, TypeVar

from msgspec import Raw, Struct

from bide.blocks import BaseMedia, File, Media, media_of
from bide.engine.journal import Step
from bide.engine.records import Noted
from bide.engine.scope import Paused, Scope
from bide.engine.steps import committed
from bide.errors import ArtifactTooLarge, MissingUser, ReplayMismatch, SessionNotFound, StoreError, UsageError
from bide.stores.base import FileInfo, Folder, Store
from bide.values import StructCodec, check_name, decode, digest, encode, scrub

__all__ = ["MAX_ARTIFACT_BYTES", "Artifact", "Artifacts", "FileInfo"]

T = TypeVar("T")
MAX_ARTIFACT_BYTES = 32 * 2**20
_BINARY = "application/octet-stream"
_MEDIA_TYPE = re.compile(r"[\w.+-]{1,100}/[\w.+-]{1,150}(;[ -~]{1,100})?", re.ASCII)
_Seen = tuple[int, str]  # A version and a hash, since numbers begin again after a delete.


class Artifact(Struct, frozen=True):
    """One version of a file."""

    name: str
    version: int
    media_type: str
    data: bytes

    @property
    def text(self) -> str:
        try:
            return self.data.decode()
        except UnicodeError:
            raise UsageError(f"The artifact {self.name!r} is {self.media_type}, and no UTF-8 text.") from None

    def as_media(self) -> Media:
        """A block for a message or a tool's result."""
        file = File.from_bytes(self.data, self.media_type, self.name)
        return media_of(file.media_type, file.data, name=file.name)

    def __repr__(self) -> str:
        return f"<Artifact {self.name!r}, version {self.version}, {self.media_type}, {len(self.data):,} bytes>"


class Artifacts:
    """A session's files and, under names that start with `user:`, its user's.

    Get it from `ctx.artifacts` or `Runner.artifacts`.
    """

    def __init__(self, store: Store, session_id: str | None, user_id: str | None) -> None:
        self._store, self._session_id, self._user_id = store, session_id, user_id

    def save(self, name: str, content: str | bytes | Media, media_type: str = "") -> Awaitable[int]:
        """Add the next version, from 1, and return its number. It holds at most `MAX_ARTIFACT_BYTES`."""
        _check_name(name)
        data, media_type = _content_of(name, content, media_type)

        async def save(key: str) -> int:
            user_id, session_id = folder = await self._folder(name)
            if not (user_id or session_id):
                raise MissingUser(f"The artifact {name!r} belongs to a user, so the session needs a user_id.")
            version = await self._store.save_file(folder, name, media_type, data, key)
            try:
                await self._check_session(user_id)
            except SessionNotFound:  # It was erased meanwhile, and nothing else would ever erase this.
                if session_id:
                    await self._store.delete_file(folder, name)
                raise
            return version

        return self._once("save", name, save, int)

    def load(self, name: str, version: int | None = None) -> Awaitable[Artifact | None]:
        """The latest version, or the given one. None if there is none."""
        _check_name(name)
        if version is not None and not (type(version) is int and 0 < version < 2**31):
            raise UsageError(f"An artifact's versions are whole numbers from 1, not {version!r:.100}.")
        return self._load(name, version)

    def list(self) -> Awaitable[Sequence[FileInfo]]:
        """The latest version of each artifact, by name."""

        async def latest(key: str) -> Sequence[FileInfo]:
            user_id = await self._user()
            folders = [Folder(user_id, self._session_id)] if self._session_id else []
            folders += [Folder(user_id, None)] if user_id else []
            files = {file.name: file for folder in folders for file in await self._store.list_files(folder)}
            return [files[name] for name in sorted(files)]

        return self._once("list", "", latest, list[FileInfo])

    def versions(self, name: str) -> Awaitable[Sequence[FileInfo]]:
        """Oldest first."""
        _check_name(name)

        async def versions(key: str) -> Sequence[FileInfo]:
            return [file for file in await self._store.list_files(await self._folder(name)) if file.name == name]

        return self._once("versions", name, versions, list[FileInfo])

    def delete(self, name: str) -> Awaitable[None]:
        """Erase all its versions, if it has any."""
        _check_name(name)
        return self._once("delete", name, lambda key: self._delete(name), type(None))

    def _once(self, verb: str, name: str, work: Callable[[str], Awaitable[T]], returns: Any) -> Awaitable[T]:
        """`work` gets a key that is the same on each attempt."""
        return work(secrets.token_hex(16))

    def _load(self, name: str, version: int | None) -> Awaitable[Artifact | None]:
        return self._fetch(name, version)

    async def _fetch(self, name: str, version: int | None) -> Artifact | None:
        found = await self._store.load_file(await self._folder(name), name, version)
        return Artifact(name, found[0].version, found[0].media_type, found[1]) if found else None

    async def _delete(self, name: str) -> None:
        await self._store.delete_file(await self._folder(name), name)

    async def _folder(self, name: str) -> Folder:
        if not (self._session_id or name.startswith("user:")):
            raise UsageError(f"The artifact {name!r} belongs to a session. Give a session_id, or start it with user:.")
        return Folder(await self._user(), None if name.startswith("user:") else self._session_id)

    async def _user(self) -> str | None:
        return await self._check_session(self._user_id)

    async def _check_session(self, user_id: str | None) -> str | None:
        """Return the session's user, who must be this one if one is given."""
        if not (session_id := self._session_id):
            return user_id
        turns = await self._store.list_runs(session_id=session_id, limit=1)  # Unlike the next, it reads no journal.
        turns = turns or [turn.info for turn in await self._store.load_session(session_id, 1)]
        if not turns or user_id not in (None, turns[0].user_id):
            raise SessionNotFound(session_id)
        return turns[0].user_id


class _OfRun(Artifacts):
    async def _user(self) -> str | None:
        return self._user_id


class ReadOnlyArtifacts(_OfRun):
    """For a context that can take no steps. It sees the store as it is now."""

    def _once(self, verb: str, name: str, work: Callable[[str], Awaitable[T]], returns: Any) -> Awaitable[T]:
        if verb in ("save", "delete"):
            raise UsageError(f"This context is read-only. Do the {verb} of {name!r} in a tool or a hook.")
        return work("")


class RecordedArtifacts(_OfRun):
    """Each call is a step, so a replay changes nothing and sees what it first saw."""

    def __init__(self, scope: Scope, line: Callable[[], Scope]) -> None:
        self._execution, self._line = scope.execution, line
        super().__init__(scope.execution.store, scope.execution.info.session_id, scope.execution.info.user_id)

    def _once(self, verb: str, name: str, work: Callable[[str], Awaitable[T]], returns: Any) -> Awaitable[T]:
        async def body(scope: Scope) -> T:
            await self._execution.commit()  # A run that has been taken over stops here.
            return await _or_crash(scope, work(scope.idempotency_key))

        scope = self._step(verb, name)
        return committed(scope, lambda: scope.run(body, _codec(returns)))

    def _load(self, name: str, version: int | None) -> Awaitable[Artifact | None]:
        found: Artifact | None = None

        async def body(scope: Scope) -> _Seen | None:
            nonlocal found
            found = await _or_crash(scope, self._fetch(name, version))
            return _seen(found) if found else None

        async def load() -> Artifact | None:
            seen = await committed(scope, lambda: scope.run(body, _codec(_Seen | None)))
            if found or not seen:
                return found
            if kept := self._execution.journal.notes.get(_note_of(scope.step)):
                artifact: Artifact = _codec(Artifact).load(kept)
                return artifact
            again = await _or_crash(caller, self._fetch(name, seen[0]))
            if again and _seen(again) == seen:
                return again
            self._execution.abort(
                ReplayMismatch(
                    f"{caller.step.address} loaded version {seen[0]} of the artifact {name!r}, which has been "
                    "deleted since. Save it again as it was, or abandon the run."
                )
            )
            raise caller.pause(Paused.FOR_STOP)

        caller, scope = self._line(), self._step("load", name, version)
        return load()

    async def _delete(self, name: str) -> None:
        """Code of this run that has loaded it and may yet be replayed needs a copy."""
        journal = self._execution.journal
        for step in [step for step in journal.steps if (step.kind, step.name) == ("artifact", "load_artifact")]:
            if step.output and decode(step.started.input) == name and _note_of(step) not in journal.notes:
                seen = None if any(above.output for above in step.lineage()[:-1]) else decode(step.output)
                if seen and (artifact := await self._fetch(name, seen[0])) and _seen(artifact) == tuple(seen):
                    journal.add(Noted(_note_of(step), Raw(encode(artifact))))
        await self._execution.commit()
        await super()._delete(name)

    def _step(self, verb: str, name: str, version: int | None = None) -> Scope:
        # Content is no part of the digest, since a document that is made again often differs, if only in its date.
        fingerprint = digest([name, version])
        return self._line().child("artifact", f"{verb}_artifact", Raw(encode(name)), fingerprint, ordered=True)


class _Codec(StructCodec):
    def dump(self, value: Any, name: str) -> bytes:
        return encode(value)


_codec: Callable[[Any], _Codec] = functools.cache(_Codec)


async def _or_crash(scope: Scope, work: Awaitable[T]) -> T:
    """A store that fails ends the run as a failed commit does, so that the error is not replayed for ever."""
    try:
        return await work
    except StoreError as error:
        scope.execution.error, scope.execution.lost = error, True
        raise scope.pause(Paused.FOR_STOP) from None


def _seen(artifact: Artifact) -> _Seen:
    return artifact.version, hashlib.sha256(artifact.data).hexdigest()[:32]


def _note_of(load: Step) -> str:
    return f"bide.artifact.{load.id}"


def _check_name(name: str) -> None:
    check_name(name, "An artifact's name")
    if "/" in name or "\\" in name or name.removeprefix("user:") in ("", ".", ".."):
        raise UsageError(f"An artifact's name is a plain file name, with no / or \\, not {name!r}.")


def _content_of(name: str, content: object, media_type: str) -> tuple[bytes, str]:
    usual = "text/plain" if isinstance(content, str) else _BINARY
    if isinstance(content, BaseMedia) and content.data:
        usual, content = content.media_type, content.data
    if not isinstance(content, str | bytes | bytearray):
        raise UsageError(f"An artifact is text, bytes or a media block that holds data, not {content!r:.100}.")
    if isinstance(content, str) and len(content) <= MAX_ARTIFACT_BYTES:
        content = scrub(content).encode()
    if isinstance(content, str) or len(content) > MAX_ARTIFACT_BYTES:
        raise ArtifactTooLarge(
            f"The artifact {name!r} is over {MAX_ARTIFACT_BYTES // 2**20} MiB. Keep it elsewhere, and save its URL."
        )
    if not (isinstance(media_type, str) and _MEDIA_TYPE.fullmatch(media_type := media_type or usual)):
        raise UsageError(f"A media_type has the form type/subtype, not {media_type!r:.100}.")
    return bytes(content), media_type
