"""Showing a run while it goes."""

import asyncio

from bide import Event
from bide import events as e
from bide.cli.screen import Part, Screen, brief, call_of, counted, name_of

SPINNER_DELAY = 0.2
ITEMS_PER_LINE, FAILURES_SHOWN = 1000, 5


class Progress:
    """A listener. On a terminal one reply at a time streams; elsewhere whole replies go to standard error."""

    def __init__(self, screen: Screen, streams: bool) -> None:
        self._screen, self._streams = screen, streams
        self._unshown: dict[str, list[str]] = {}  # The deltas of each model call, by address.
        self._streaming: str | None = None
        self._held: list[tuple[Part, ...]] = []  # Lines that wait for the streaming reply to end.
        self._last_reply: e.MessageEvent | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._activity = "working"
        self._failures: dict[str, int] = {}  # Of each map under way, by the prefix of its items' addresses.

    def __call__(self, event: Event) -> None:
        if not event.address.startswith(tuple(self._failures)):
            self._show(event)
        if isinstance(event, e.NodeStart | e.NodeEnd) and event.item is not None:
            self._count(event, event.item)
        if self._streams and not self._timer:
            self._timer = asyncio.get_running_loop().call_later(SPINNER_DELAY, self._spin)

    def _show(self, event: Event) -> None:
        match event:
            case e.TextDelta() if self._streams:
                self._stream(event)
            case e.MessageEvent() if event.message.text.strip():
                was_streamed = self._end_stream(event.address)
                self._release_reply()
                if self._streams and not was_streamed:
                    self._line(*_said(event))
                self._last_reply = event
            case e.ModelEnd():
                self._end_stream(event.address)
            case e.Retry():
                void = "The text above is void. " if self._end_stream(event.address) else ""
                self._line((f"  ! {void}Trying again in {event.delay:.1f} s: {brief(event.error, 200)}", "yellow"))
            case e.ToolStart():
                self._line((f"  → {call_of(event.call)}", "cyan"))
            case e.ToolEnd(result=result) if result:
                line = brief(f"{name_of(result.name)}: {result.text}", 110)
                self._line((f"  ← {line}", "yellow" if result.is_error else "dim"))
            case e.Custom():
                self._line((f"  · {brief(event.data)}", "dim"))
            case e.NodeStart(item=None) if event.kind not in ("passthrough", "join"):
                self._line((f"  ▸ {_place(event)}", "dim"))
            case e.NodeEnd(item=None):
                self._failures.pop(f"{event.address}/", None)
                self._activity = "working"
                if event.error:
                    self._line((f"  ✗ {_place(event)}", "red"))
                elif event.kind == "map":
                    self._line((f"  ✓ {_place(event)}: {counted(len(event.output), 'item')}", "dim"))

    def _count(self, event: e.NodeStart | e.NodeEnd, item: int) -> None:
        """A map may have any number of items, so what happens inside them is left to `bide show`."""
        prefix = event.address[: event.address.rindex(f"/{event.name}:") + 1]
        if any(prefix.startswith(outer) and prefix != outer for outer in self._failures):
            return
        failures = self._failures.setdefault(prefix, 0)
        if isinstance(event, e.NodeStart):
            self._activity = f"{_place(event)}: item {item:,}"
            if item and not item % ITEMS_PER_LINE and not self._streams:
                self._line((f"  … {self._activity}", "dim"))
        elif event.error and failures <= FAILURES_SHOWN:
            self._failures[prefix] += 1
            what = f"item {item:,}: {brief(event.error, 200)}" if failures < FAILURES_SHOWN else "more items failed"
            self._line((f"  ✗ {_place(event)}: {what}", "yellow"))

    def finish(self, output: object = None) -> bool:
        """End what is open, and return whether the output is on standard output already."""
        if self._timer:
            self._timer.cancel()
        self._end_stream(self._streaming or "")
        self._screen.stop_spinner()
        is_last_reply = self._last_reply is not None and self._last_reply.message.text == output
        if not is_last_reply:
            self._release_reply()
        return is_last_reply and self._streams

    def _spin(self) -> None:
        self._screen.spin(self._activity)
        self._timer = asyncio.get_running_loop().call_later(SPINNER_DELAY, self._spin)

    def _stream(self, delta: e.TextDelta) -> None:
        self._unshown.setdefault(delta.address, []).append(delta.text)
        if self._streaming == delta.address:
            self._screen.write(*self._unshown.pop(delta.address))
        elif self._streaming is None and delta.text.strip():
            self._streaming = delta.address
            self._screen.write((f"{delta.path[-1]}: ", "bold"), "".join(self._unshown.pop(delta.address)).lstrip())

    def _end_stream(self, address: str) -> bool:
        self._unshown.pop(address, None)
        if address != self._streaming:
            return False
        self._streaming, held, self._held = None, self._held, []
        self._screen.end_line()
        for line in held:
            self._line(*line)
        return True

    def _release_reply(self) -> None:
        """Off a terminal the latest reply waits, since it may turn out to be the run's output."""
        if not self._streams and (reply := self._last_reply):
            self._last_reply = None
            self._screen.note(*_said(reply))

    def _line(self, *parts: Part) -> None:
        self._release_reply()
        if self._streaming:
            self._held.append(parts)
        else:
            (self._screen.say if self._streams else self._screen.note)(*parts)


def _said(event: e.MessageEvent) -> tuple[Part, ...]:
    return (f"{event.path[-1]}: ", "bold"), event.message.text.strip()


def _place(event: Event) -> str:
    return brief(" › ".join(event.path[1:]), 200)
