"""Either end of an HTTP/2 connection, on the `h2` library and so independent of our frames."""

import asyncio
import contextlib
from collections.abc import Callable, Iterator

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import ProtocolError

from bench.traffic import GONE

PREFACE_HEAD = b"PRI * HTTP/2.0\r\n\r\n"  # what an HTTP/1 reader takes for a head
CONNECTION_WINDOW = 1 << 24


class Peer:
    """With `on_request` it is a server, whose reader has already given up PREFACE_HEAD."""

    def __init__(
        self,
        reader: asyncio.StreamReader,
        writer: asyncio.StreamWriter,
        on_request: Callable[["Stream"], object] | None = None,
    ) -> None:
        self.writer = writer
        self.streams: dict[int, Stream] = {}
        self._reader, self._on_request = reader, on_request
        self._h2 = H2Connection(H2Configuration(not on_request, header_encoding="latin-1"))
        with self.sending() as h2:
            h2.initiate_connection()
            h2.increment_flow_control_window(CONNECTION_WINDOW)
            if on_request:
                h2.receive_data(PREFACE_HEAD)

    @contextlib.contextmanager
    def sending(self) -> Iterator[H2Connection]:
        """Frames for a stream that has closed are dropped. Whoever reads it learns why."""
        with contextlib.suppress(ProtocolError):
            yield self._h2
        if not self.writer.is_closing():
            self.writer.write(self._h2.data_to_send())

    def open(self, fields: dict[str, str]) -> "Stream":
        stream = Stream(self, self._h2.get_next_available_stream_id())
        stream.send_head(fields)
        return stream

    async def run(self) -> None:
        """Reads until the connection ends."""
        try:
            with contextlib.suppress(*GONE):
                while data := await self._reader.read(1 << 18):
                    for event in self._h2.receive_data(data):
                        self._take(event)
                    with self.sending():
                        pass
        finally:
            self.writer.close()
            for stream in self.streams.values():
                stream.take(None)

    def _take(self, event: events.Event) -> None:
        if isinstance(event, events.RequestReceived):
            self._on_request(Stream(self, event.stream_id))
        elif isinstance(event, events.DataReceived) and event.data:
            with self.sending() as h2:  # at once, so that a slow stream blocks no other
                h2.increment_flow_control_window(len(event.data))
        if isinstance(event, events.WindowUpdated | events.RemoteSettingsChanged):
            for stream in self.streams.values():
                stream.may_send.set()
        elif stream := self.streams.get(getattr(event, "stream_id", 0)):
            stream.take(None if isinstance(event, events.StreamReset) else event)


class Stream:
    """Reading one that has broken off raises ConnectionResetError."""

    def __init__(self, peer: Peer, number: int) -> None:
        self.may_send = asyncio.Event()
        self._peer, self._number = peer, number
        self._events = asyncio.Queue[events.Event | None]()
        self._broken = False
        peer.streams[number] = self

    def take(self, event: events.Event | None) -> None:
        """None means that it has broken off."""
        self._events.put_nowait(event)
        if event is None:
            self._broken = True
            self.may_send.set()

    async def read_head(self) -> dict[str, str]:
        return dict((await self._next()).headers)

    async def read_body(self) -> bytes:
        pieces = []
        while isinstance(event := await self._next(), events.DataReceived):
            pieces.append(event.data)
            if event.data:
                with self._peer.sending() as h2, contextlib.suppress(KeyError):  # if forgotten
                    h2.increment_flow_control_window(len(event.data), self._number)
        return b"".join(pieces)

    def send_head(self, fields: dict[str, str]) -> None:
        with self._peer.sending() as h2:
            h2.send_headers(self._number, list(fields.items()))

    async def send(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest and not self._broken:
            self.may_send.clear()
            with self._peer.sending() as h2:
                while rest and (window := h2.local_flow_control_window(self._number)) > 0:
                    size = min(window, h2.max_outbound_frame_size)
                    h2.send_data(self._number, bytes(rest[:size]))
                    rest = rest[size:]
            if rest:
                await self.may_send.wait()

    def end(self) -> None:
        with self._peer.sending() as h2:
            h2.end_stream(self._number)

    def close(self) -> None:
        """Resets it, unless both sides have ended it."""
        with self._peer.sending() as h2:
            h2.reset_stream(self._number, ErrorCodes.CANCEL)
        del self._peer.streams[self._number]

    async def _next(self) -> events.Event:
        if (event := await self._events.get()) is None:
            raise ConnectionResetError
        return event
