"""The reading half of a caller's connection: bytes become a head, and a body as it arrives.

Only one request is read at a time. What follows it waits unparsed, and mostly in the kernel.
"""

from proxy.message.body import Body
from proxy.message.heads import Request
from proxy.message.pipe import Pipe
from proxy.message.quota import LEAST_READ, Charge
from proxy.policy.admission import Refused
from proxy.policy.outcome import Fault
from proxy.wire.http1.bodies import Chunked, Framer, Sized
from proxy.wire.http1.heads import SMALL_HEAD, Malformed, TooLarge
from proxy.wire.http1.port import Port
from proxy.wire.http1.requests import CHUNKS, RequestHead, read_request
from proxy.wire.net.channel import Channel
from proxy.wire.port import NO_ROOM


class Upload:
    """A body that is still arriving."""

    __slots__ = ("framer", "pipe", "request", "started")

    def __init__(self, request: Request, framer: Framer, pipe: Pipe, started: bool) -> None:
        self.request, self.framer, self.pipe, self.started = request, framer, pipe, started


class CallerReader(Channel):
    __slots__ = (
        *("port", "half_closed", "unread", "wants_input", "ignores_input", "upload", "in_line"),
        *("_large", "_searched", "_reserved", "_head_size", "_charge", "_pipe"),
    )

    def __init__(self, port: Port) -> None:
        super().__init__(port.quotas.memory)
        self.port = port
        self.half_closed = False
        self.unread = b""
        self.wants_input = True  # it is between requests, and has no step pending
        self.ignores_input = False  # nothing more that the caller sends is wanted
        self.upload: Upload | None = None
        self.in_line = False  # for room for a large head
        self._large = False  # the present head has joined that line
        self._pipe: Pipe | None = None  # the present request's, even after its body has ended
        self._searched = 0  # of `unread`, for the end of a head
        self._reserved = 0  # for a large head that is still arriving
        self._head_size = 0  # of the present request
        self._charge: Charge | None = None  # only for more than the least read

    def next_step(self) -> None:
        raise NotImplementedError

    def data_received(self, data: bytes) -> None:
        if self.upload is not None:
            data = self._read_body(self.upload, data)
        if self.ignores_input or not data:
            return
        self.unread = unread = self.unread + data
        if len(unread) >= LEAST_READ:
            self._weigh()
            # Reading on is the only way to see a caller leave, but no reason to fill the memory.
            if self._head_size or len(unread) >= self.memory.read_size():
                self.pause_reading()
        if self.wants_input:
            self.wants_input = False
            self.port.batcher.step(self.next_step)

    def resume_reading(self) -> None:
        has_next = self._head_size and len(self.unread) >= LEAST_READ
        if not (has_next or self.in_line or self.half_closed):
            super().resume_reading()

    def read_head(self) -> RequestHead | None:
        """None if more must arrive first. Raises `Refused`."""
        data = self.unread
        if data and data[0] in b"\r\n":
            self.unread = data = data.lstrip(b"\r\n")
        head = read_request(self.port.heads, data, self._searched) if data else None
        if head is None:
            self._await_rest_of_head()
            return None
        self.unread, self._head_size = data[head.size :], head.size
        self._searched = self._reserved = 0
        if head.length:
            self._attach_body(head, data)
        elif self._charge is not None:
            self._settle()
        return head

    def forget_request(self) -> None:
        self._head_size = 0
        if self._pipe is not None:
            self.expected = 0
            self.ignores_input |= self.upload is not None
            self._pipe.free()
            self.upload = self._pipe = None
        if self._charge is not None:
            self._weigh()
        if self._large:
            self._large = self.in_line = False
            self.port.large_heads.leave(self)

    def stop_reading(self) -> None:
        """Nothing after a fault can be trusted."""
        self.ignores_input, self.unread, self._reserved = True, b"", 0
        self.break_body()
        if self._charge is not None:
            self._weigh()

    def break_body(self) -> None:
        upload, self.upload = self.upload, None
        if upload is not None:
            self.ignores_input = True
            upload.pipe.end(Fault.BAD_BODY)

    def take_unread(self) -> bytes:
        data, self.unread = self.unread, b""
        self._weigh()
        return data

    def _await_rest_of_head(self) -> None:
        self._searched, self.wants_input = len(self.unread), True
        if self._searched < SMALL_HEAD or self._large:
            self._settle()
            return
        self._large = self.in_line = True
        self.pause_reading()
        if not self.port.large_heads.join(self, self._let_in):
            raise Refused(*NO_ROOM)

    def _let_in(self) -> None:
        self.in_line, self._reserved = False, self.port.quotas.limits.header_size
        self._settle()

    def _settle(self) -> None:
        self._weigh()
        self.resume_reading()

    def _weigh(self) -> None:
        size = max(self._reserved, self._head_size + len(self.unread))
        if self._charge is None:
            self._charge = Charge(self.memory)
        self._charge.resize(size if size >= LEAST_READ else 0)

    def _attach_body(self, head: RequestHead, received: bytes) -> None:
        request, quotas, data = head.request, self.port.quotas, self.unread
        length = None if head.length == CHUNKS else head.length
        framer = Chunked(self.port.heads, True, head.options) if length is None else Sized(length)
        try:
            start = framer.feed(data)
        except (Malformed, TooLarge):
            self.unread = received  # a refusal is named by the head that this starts with
            raise Refused(Fault.BAD_BODY.status, Fault.BAD_BODY.detail) from None
        self.unread, request.trailers = framer.rest, framer.trailers
        if self._charge is not None:
            self._settle()
        room = min(self.memory.limit - self.memory.used, quotas.limits.replay_body)
        if framer.complete and len(start) <= room:
            request.body = Body.of(start, length, quotas)
            return
        self._pipe = pipe = Pipe(self, self.memory)
        request.body = Body(pipe, length, quotas)
        pipe.feed(start, len(start))
        if framer.complete:
            pipe.end()
        else:
            self.upload = Upload(request, framer, pipe, bool(data))

    def _read_body(self, upload: Upload, data: bytes) -> bytes:
        """Gives what follows it."""
        framer, upload.started = upload.framer, True
        try:
            upload.pipe.feed(framer.feed(data), len(data))
        except (Malformed, TooLarge):
            self.break_body()
            return b""
        self.expected = framer.left
        if framer.complete:
            self.upload, upload.request.trailers = None, framer.trailers
            upload.pipe.end()
        return framer.rest
