"""One stream's state and windows, and what the streams of a connection share in order to send."""

from proxy.message.headers import NO_HEADERS
from proxy.message.quota import Memory
from proxy.policy.settings import KIB
from proxy.wire.http2 import frames
from proxy.wire.http2.compression import NO_TABLE, encode
from proxy.wire.http2.frames import END_STREAM, FRAME_SIZE, HEAD, Code, Malformed
from proxy.wire.http2.heads import read_trailers

# What a stream may send unasked, and so the most that one costs if it stalls from the start. A
# caller keeps the default: it sends before it has our settings, and httpx fails on a smaller one.
UPSTREAMS_WINDOW = 32 * KIB
# A window grows if half of it is used within this many seconds, and falls back if not.
BUSY_WITHIN = 1.0


class Output:
    def __init__(self, memory: Memory, own_window: int) -> None:
        self.memory = memory
        self.own_window = own_window  # with which each stream starts, as we have granted
        self.pending: list[bytes | memoryview] = []  # for whoever has the socket
        self.streams: dict[int, Stream] = {}  # until both sides have ended, or one resets
        self.window = self.first_window = frames.DEFAULT_WINDOW  # as the peer has granted
        self.useful_frames = 0  # those that earn the peer an `Allowance`
        self.before_block = NO_TABLE  # goes in front of the first head only


class Stream:
    """A subclass reads the head. The session fills in the rest, and then calls `advance`."""

    __slots__ = (
        *("output", "number", "send_window", "window", "arrived", "trailers", "left"),
        *("has_head", "ended", "sent_end", "error", "_unread", "_promised", "_refilled_at"),
    )

    def __init__(self, output: Output, number: int, now: float) -> None:
        self.output, self.number = output, number
        self.send_window, self.window = output.first_window, output.own_window
        self.arrived: list[bytes | memoryview] = []
        self.trailers = NO_HEADERS
        self.left: int | None = None  # of its Content-Length
        self.has_head = self.ended = self.sent_end = False  # the first two are the peer's
        self.error: int | Malformed | None = None  # a reset's code, or the peer's fault
        self._unread = 0  # bytes that have come, and that its reader has not taken
        self._promised = 0  # the growth of its window, which counts in `Memory.promised`
        self._refilled_at = now
        output.streams[number] = self

    def read_head(self, packed: bytes) -> None:
        """Sets `has_head` and `left`, unless it is an interim one. Raises `Malformed`."""
        raise NotImplementedError

    def advance(self) -> None:
        """Something has come for it, or it may send more."""
        raise NotImplementedError

    def got_fields(self, packed: bytes, ended: bool) -> None:
        if self.ended:
            raise Malformed("it goes on after its end", Code.STREAM_CLOSED)
        if not self.has_head:
            self.read_head(packed)
        elif ended:
            self.trailers = read_trailers(packed)
        else:
            raise Malformed("its trailers do not end it")
        if ended:
            self.got_end()

    def got_data(self, data: bytes | memoryview) -> None:
        if self.ended:
            raise Malformed("it goes on after its end", Code.STREAM_CLOSED)
        if not self.has_head:
            raise Malformed("its body comes before its head")
        if not (size := len(data)):
            return
        self.window -= size
        if self.window < 0:
            raise Malformed("it sends more than its window allows", Code.FLOW_CONTROL_ERROR)
        if self.left is not None:
            self.left -= size
            if self.left < 0:
                raise Malformed("its body is longer than its Content-Length")
        self._unread += size
        self.arrived.append(data)

    def got_end(self) -> None:
        if self.left or not self.has_head:
            raise Malformed("it ends before its Content-Length or its head")
        self.ended = True
        if self.sent_end:
            del self.output.streams[self.number]

    def take(self) -> bytes:
        """The body so far. By its length alone HTTP/1 would call it whole, so the last byte waits
        until the stream has ended soundly.
        """
        data, self.arrived = b"".join(self.arrived), []
        if self.left == 0 and not self.ended and data:
            data, self.arrived = data[:-1], [data[-1:]]
        return data

    def passed_on(self, size: int, now: float) -> bool:
        """So much has left the buffer. Gives whether the peer is told that it may send more."""
        self._unread -= size
        memory, first = self.output.memory, self.output.own_window
        ahead = self.window + self._unread  # the most that the peer can be ahead of the reader
        if self.ended or self.error is not None or 2 * ahead > first + self._promised:
            return False
        memory.promised -= self._promised
        wanted = memory.window_size()
        if now - self._refilled_at > BUSY_WITHIN:
            wanted = min(wanted, first)
        self._promised, self._refilled_at = max(0, max(wanted, ahead) - first), now
        memory.promised += self._promised
        if wanted <= ahead:
            return False
        self.window += wanted - ahead
        self.output.useful_frames += 1  # a body that comes in is traffic too
        self.output.pending.append(
            frames.word_frame(frames.WINDOW_UPDATE, self.number, wanted - ahead)
        )
        return True

    @property
    def room(self) -> int:
        own, shared = self.send_window, self.output.window
        return own if own < shared else shared

    def send_fields(self, packed: bytes, end: bool) -> None:
        output = self.output
        block, output.before_block = output.before_block + encode(packed), b""
        output.pending.append(frames.head_frames(self.number, block, END_STREAM if end else 0))
        output.useful_frames += self.error is None  # or refusals would refill the allowance
        if end:
            self._end_sending()

    def send_data(self, data: bytes | memoryview, end: bool) -> None:
        """There must be `room` for it."""
        output, size = self.output, len(data)
        self.send_window -= size
        output.window -= size
        if size > FRAME_SIZE:
            full, data = HEAD.pack(FRAME_SIZE << 8, 0, self.number), memoryview(data)
            for at in range(0, size - FRAME_SIZE, FRAME_SIZE):
                output.pending += (full, data[at : at + FRAME_SIZE])
            data = data[at + FRAME_SIZE :]
        output.pending += (HEAD.pack(len(data) << 8, END_STREAM if end else 0, self.number), data)
        output.useful_frames += (self.error is None) + size // FRAME_SIZE
        if end:
            self._end_sending()

    def close(self, code: Code) -> None:
        """It is reset unless it has closed already. Nothing more comes for it."""
        output = self.output
        if output.streams.pop(self.number, None) or isinstance(self.error, Malformed):
            output.pending.append(frames.word_frame(frames.RST_STREAM, self.number, code))
        output.memory.promised -= self._promised
        self._promised, self.sent_end, self.error = 0, True, code

    def _end_sending(self) -> None:
        self.sent_end = True
        if self.ended:
            self.output.streams.pop(self.number, None)
