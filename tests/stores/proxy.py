"""A relay between a store and its test server, which fails on demand."""

import asyncio
import contextlib
from typing import Self


class Proxy:
    def __init__(self, port: int) -> None:
        self.requests = 0
        self.lose_reply = False
        """The next reply is dropped with its connection, once `meanwhile` is set."""
        self.reply_lost, self.meanwhile, self.flowing = asyncio.Event(), asyncio.Event(), asyncio.Event()
        self.meanwhile.set()
        self.flowing.set()
        self._port = port
        self._relays: set[asyncio.Task[None]] = set()

    async def __aenter__(self) -> Self:
        self._listener = await asyncio.start_server(self._accept, "127.0.0.1", 0)
        return self

    async def __aexit__(self, *error: object) -> None:
        self._listener.close()
        for relay in self._relays:
            relay.cancel()
        await asyncio.gather(*self._relays, return_exceptions=True)

    def relayed(self, url: str) -> str:
        return url.replace(f":{self._port}/", f":{self._listener.sockets[0].getsockname()[1]}/")

    def _accept(self, *client: asyncio.StreamReader | asyncio.StreamWriter) -> None:
        self._relays.add(asyncio.create_task(self._relay(*client)))

    async def _relay(self, requests: asyncio.StreamReader, client: asyncio.StreamWriter) -> None:
        with contextlib.closing(client):
            replies, server = await asyncio.open_connection("127.0.0.1", self._port)
            await asyncio.gather(self._copy(requests, server, False), self._copy(replies, client, True))

    async def _copy(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter, is_reply: bool) -> None:
        with contextlib.closing(sink), contextlib.suppress(ConnectionError):
            while data := await source.read(1 << 16):
                await self.flowing.wait()
                self.requests += not is_reply
                if is_reply and self.lose_reply:
                    self.lose_reply = False
                    self.reply_lost.set()
                    await self.meanwhile.wait()
                    return
                sink.write(data)
