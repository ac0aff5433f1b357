"""One connection's frames, for either end, with no I/O: RFC 9113, sections 3 to 6.

Bytes go into `receive`, which leaves what they bring on the streams. So a stream whose head, body
and trailers come in one read is looked at once, and one that is reset in it is never begun.
"""

from collections.abc import Callable

from proxy.message.quota import Quotas
from proxy.wire.http2 import frames
from proxy.wire.http2.compression import Decoder
from proxy.wire.http2.floods import CHEAP, COSTLY, Allowance
from proxy.wire.http2.frames import (
    ACK,
    DATA,
    END_HEADERS,
    END_STREAM,
    FRAME_SIZE,
    HAS_PRIORITY,
    HEAD,
    HEADERS,
    MOST,
    PADDED,
    PSEUDO_FIELDS,
    Code,
    Malformed,
    Violation,
)
from proxy.wire.http2.streams import UPSTREAMS_WINDOW, Output, Stream

MOST_STREAMS = 4096  # from one caller's connection
# The frames that one connection may have read in a turn of the event loop. A head counts as more
# than one, by its size once it is expanded.
WORK_A_TURN, HEAD_BYTES_A_FRAME = 1024, 256
# A head comes in full frames, or nearly so. Many more of them than it needs are a flood.
SPARE_CONTINUATIONS = 64

_SIZES = {frames.PRIORITY: 5, frames.RST_STREAM: 4, frames.PING: 8, frames.WINDOW_UPDATE: 4}
_FOR_A_STREAM = {frames.PRIORITY, frames.RST_STREAM}
_FOR_THE_CONNECTION = {frames.SETTINGS, frames.PING, frames.GOAWAY}


class Session(Output):
    def __init__(self, quotas: Quotas, accept: Callable[[int], Stream] | None, now: float) -> None:
        """`accept` makes a stream for a number. Without it, this is the client's end."""
        super().__init__(quotas.memory, frames.DEFAULT_WINDOW if accept else UPSTREAMS_WINDOW)
        self.unread = b""
        self.touched: dict[Stream, None] = {}  # those to `advance`; whoever does so empties it
        self.last_stream = 0  # the highest that has been opened
        self.takes_up_to = MOST  # as our GOAWAY says
        self.peer_is_leaving = False  # it has sent a GOAWAY
        self.most_streams: int | None = None  # as the peer allows, once its settings have come
        self.pings_answered = 0
        self._quotas, self._accept, self._now = quotas, accept, now
        self._decoder, self._allowance = Decoder(), Allowance(now)
        self._expected = frames.PREFACE if accept else b""
        self._block: list[bytes] = []  # a head that awaits its continuation
        self._block_of = 0, 0  # its stream and flags
        self._received = 0  # since the connection's window was last filled
        ours = {frames.INITIAL_WINDOW: self.own_window}
        ours |= {frames.MAX_STREAMS: MOST_STREAMS} if accept else {frames.ENABLE_PUSH: 0}
        self.pending += (b"" if accept else frames.PREFACE, frames.settings_frame(ours))
        # Only the streams' own windows hold a sender back, so that none can block another.
        self._grant(0, MOST - frames.DEFAULT_WINDOW)

    @property
    def unfinished_head(self) -> int:
        return sum(map(len, self._block))

    def receive(self, new: bytes | memoryview, now: float, may_open: int = MOST) -> bool:
        """Gives whether it has left whole frames for another turn. Raises `Violation`.

        It stops before the head that would open more than `may_open` streams.
        """
        data = self.unread + new  # a copy, so `new` may be overwritten afterwards
        self._now = now
        at, size, work = 0, len(data), WORK_A_TURN
        if self._expected:
            at = self._read_preface(data)
        view, streams, usual = memoryview(data), self.streams, self._takes_any_frame()
        while size - at >= 9 and work > 0:
            word, flags, number = HEAD.unpack_from(data, at)
            if word >> 8 > FRAME_SIZE:
                raise Violation("a frame is larger than we allow", Code.FRAME_SIZE_ERROR)
            start, kind, number = at + 9, word & 0xFF, number & MOST
            if (end := start + (word >> 8)) > size:
                break
            if kind == HEADERS and number > self.last_stream and (may_open := may_open - 1) < 0:
                break
            at, work = end, work - 1
            try:
                if usual and kind == DATA and flags <= END_STREAM and start < end:
                    self._received += end - start
                    if (stream := streams.get(number) or self._closed(number)) is not None:
                        self.touched[stream] = None
                        stream.got_data(view[start:end])
                        if flags:
                            stream.got_end()
                elif usual and kind == HEADERS and flags | END_STREAM == END_STREAM | END_HEADERS:
                    work -= self._read_block(number, flags, data[start:end])
                else:
                    work -= self._read_other(kind, flags, number, data[start:end])
                    usual = self._takes_any_frame()
            except Malformed as error:
                work -= WORK_A_TURN // 16
                self._spend(COSTLY, "malformed messages")
                self._fail_stream(number, error)
                usual = self._takes_any_frame()
        if self._received > MOST // 2:
            self._grant(0, self._received)
            self._received = 0
        self.unread = data[at:]
        return work <= 0 or may_open < 0

    def go_away(self, last: int, code: Code = Code.NO_ERROR, reason: str = "") -> None:
        self.takes_up_to = last = min(last, self.takes_up_to)
        payload = last.to_bytes(4) + code.to_bytes(4) + reason.encode()
        self.pending.append(frames.frame(frames.GOAWAY, 0, 0, payload))

    def ping(self) -> None:
        self.pending.append(frames.frame(frames.PING, 0, 0, bytes(8)))

    def count_rapid_reset(self) -> None:
        """Raises `Violation`."""
        self._spend(CHEAP, "streams that it resets at once")

    def _takes_any_frame(self) -> bool:
        return self.most_streams is not None and not self._block

    def _read_preface(self, data: bytes) -> int:
        start = data[: len(self._expected)]
        if not self._expected.startswith(start):
            raise Violation("it does not start with the preface of HTTP/2")
        self._expected = self._expected[len(start) :]
        return len(start)

    def _read_other(self, kind: int, flags: int, number: int, payload: bytes) -> int:
        """Gives the work that it took, beyond that of any frame."""
        if self.most_streams is None and (kind != frames.SETTINGS or flags & ACK):
            raise Violation("its first frame is not its settings")
        if self._block or kind == frames.CONTINUATION:
            return self._continue_block(kind, flags, number, payload)
        if kind in (_FOR_THE_CONNECTION if number else _FOR_A_STREAM):
            raise Violation("a frame is on the wrong stream")
        if len(payload) != _SIZES.get(kind, len(payload)):
            raise Violation("a frame has the wrong size", Code.FRAME_SIZE_ERROR)
        match kind:
            case frames.DATA:
                self._read_odd_data(flags, number, payload)
            case frames.HEADERS:
                return self._begin_block(flags, number, payload)
            case frames.RST_STREAM:
                self._read_reset(number, int.from_bytes(payload))
            case frames.SETTINGS:
                return self._read_settings(flags, payload)
            case frames.PING:
                self._spend(COSTLY, "PING frames")
                self.pings_answered += flags & ACK
                if not flags & ACK:
                    self.pending.append(frames.frame(frames.PING, ACK, 0, payload))
            case frames.GOAWAY:
                self._read_goaway(payload)
            case frames.WINDOW_UPDATE:
                self._read_window(number, int.from_bytes(payload) & MOST)
            case frames.PUSH_PROMISE:
                raise Violation("it pushes, which we do not allow")
            case _:
                self._spend(CHEAP, "frames that mean nothing here")
        return 0

    def _read_odd_data(self, flags: int, number: int, payload: bytes) -> None:
        data = frames.unpadded(payload) if flags & PADDED else payload
        self._received += len(payload)
        stream = self.streams.get(number) or self._closed(number)
        if not data and not (stream and flags & END_STREAM):
            self._spend(COSTLY if payload else CHEAP, "empty DATA frames")
        if stream is not None:
            self.touched[stream] = None
            stream.got_data(data)
            if flags & END_STREAM:
                stream.got_end()
            elif padding := len(payload) - len(data):
                self._grant(number, padding)

    def _begin_block(self, flags: int, number: int, payload: bytes) -> int:
        if flags & PADDED:
            payload = frames.unpadded(payload)
        if flags & HAS_PRIORITY:
            if len(payload) < 5:
                raise Violation("a frame has the wrong size", Code.FRAME_SIZE_ERROR)
            payload = payload[5:]
        if flags & END_HEADERS:
            return self._read_block(number, flags, payload)
        self._block, self._block_of = [payload], (number, flags)
        return 0

    def _continue_block(self, kind: int, flags: int, number: int, payload: bytes) -> int:
        if kind != frames.CONTINUATION or not self._block or number != self._block_of[0]:
            raise Violation("the frames of a head are not together")
        self._block.append(payload)
        # It must be read to its end before it can be refused, or the table would be out of step.
        most = 2 * self._quotas.limits.header_size
        if (
            self.unfinished_head > most
            or len(self._block) > SPARE_CONTINUATIONS + most // FRAME_SIZE
        ):
            raise Violation("a head goes on far past limits.header_size", Code.ENHANCE_YOUR_CALM)
        if not flags & END_HEADERS:
            return 0
        block, self._block = b"".join(self._block), []
        return self._read_block(*self._block_of, block)

    def _read_block(self, number: int, flags: int, block: bytes) -> int:
        stream, limits, is_new = self.streams.get(number), self._quotas.limits, False
        if stream is None and self._accept and number > self.last_stream and number & 1:
            self.last_stream, is_new = number, True
            stream = self._open(number, self._accept)
        elif stream is None:
            self._closed(number)
        most_fields = limits.header_count + PSEUDO_FIELDS
        packed = self._decoder.decode(block, most_fields, limits.header_size)
        if stream is not None:
            self.touched[stream] = None
            stream.got_fields(packed, flags & END_STREAM == END_STREAM)
        elif self._accept and not is_new and packed.startswith(b"\r\n:"):
            raise Violation("a request comes on a stream that is used up")
        else:
            self._spend(CHEAP, "heads on streams that are closed")
        return 1 + (len(packed) + 4 * len(block)) // HEAD_BYTES_A_FRAME

    def _open(self, number: int, accept: Callable[[int], Stream]) -> Stream | None:
        if number > self.takes_up_to:
            return None
        if len(self.streams) < MOST_STREAMS:
            return accept(number)
        self.pending.append(frames.word_frame(frames.RST_STREAM, number, Code.REFUSED_STREAM))
        return None

    def _read_reset(self, number: int, code: int) -> None:
        if (stream := self.streams.pop(number, None) or self._closed(number)) is None:
            self._spend(CHEAP, "resets of streams that are closed")
        else:
            stream.error, self.touched[stream] = code, None

    def _read_settings(self, flags: int, payload: bytes) -> int:
        if len(payload) % frames.SETTING.size or (flags & ACK and payload):
            raise Violation("a frame has the wrong size", Code.FRAME_SIZE_ERROR)
        self._spend(COSTLY + len(payload) // frames.SETTING.size, "SETTINGS frames")
        if flags & ACK:
            return 0
        before = self.first_window
        self.most_streams = MOST if self.most_streams is None else self.most_streams
        for setting, value in frames.SETTING.iter_unpack(payload):
            if setting == frames.INITIAL_WINDOW and value > MOST:
                raise Violation("a window is too large", Code.FLOW_CONTROL_ERROR)
            bad_push = setting == frames.ENABLE_PUSH and value > bool(self._accept)
            if bad_push or (setting == frames.MAX_FRAME and not FRAME_SIZE <= value < 2**24):
                raise Violation("a setting is out of range")
            if setting == frames.INITIAL_WINDOW:
                self.first_window = value
            elif setting == frames.MAX_STREAMS:
                self.most_streams = value
        self.pending.append(frames.frame(frames.SETTINGS, ACK, 0))
        if self.first_window == before:
            return 0
        for stream in self.streams.values():
            stream.send_window += self.first_window - before
            self.touched[stream] = None
            if stream.send_window > MOST:
                raise Violation("a window is too large", Code.FLOW_CONTROL_ERROR)
        return len(self.streams)

    def _read_goaway(self, payload: bytes) -> None:
        if len(payload) < 8:
            raise Violation("a frame has the wrong size", Code.FRAME_SIZE_ERROR)
        self._spend(COSTLY + len(self.streams) // 8, "GOAWAY frames")
        self.peer_is_leaving, last = True, int.from_bytes(payload[:4]) & MOST
        # A caller's GOAWAY is about our streams, and as a server we open none.
        for number in [x for x in self.streams if x > last and not self._accept]:
            self._read_reset(number, Code.REFUSED_STREAM)

    def _read_window(self, number: int, more: int) -> None:
        self._spend(CHEAP, "WINDOW_UPDATE frames")
        stream = (self.streams.get(number) or self._closed(number)) if number else None
        kind = Malformed if number else Violation
        if not more:
            raise kind("a window grows by nothing")
        if stream is not None:
            stream.send_window += more
            self.touched[stream] = None
        elif not number:
            self.window += more
        if max(self.window, stream.send_window if stream else 0) > MOST:
            raise kind("a window is too large", Code.FLOW_CONTROL_ERROR)

    def _closed(self, number: int) -> Stream | None:
        """Gives no stream. Frames for one that is closed may have crossed our reset."""
        if number > self.last_stream or not number & 1:
            raise Violation("a frame is for a stream that was never opened")
        return None

    def _fail_stream(self, number: int, error: Malformed) -> None:
        """It takes no more frames. Its owner sends the reset, and may first say why."""
        if (stream := self.streams.pop(number, None)) is not None:
            stream.error, self.touched[stream] = error, None

    def _grant(self, number: int, more: int) -> None:
        self.pending.append(frames.word_frame(frames.WINDOW_UPDATE, number, more))

    def _spend(self, cost: int, what: str) -> None:
        self._allowance.spend(cost, what, self.useful_frames, self._now)
