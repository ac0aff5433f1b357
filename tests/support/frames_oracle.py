"""What must hold of an HTTP/2 session for any bytes. The tests and `bench.fuzz` both ask it.

It raises only `Violation`. The bytes mean the same however they are split. No body looks whole
before its stream has ended. And h11 reads a request, written as HTTP/1, as that one request.
"""

import re

import h11
import hpack

from proxy.message.headers import HOP_BY_HOP, encode
from proxy.message.quota import Quotas
from proxy.policy.settings import Limits
from proxy.wire.http1.bodies import announcing_chunks, chunk, last_chunk
from proxy.wire.http2.frames import Violation
from proxy.wire.http2.heads import read_request, read_response
from proxy.wire.http2.session import Session
from proxy.wire.http2.streams import Stream
from tests.support import frames as f
from tests.support.oracle import CLEAN, packets

QUOTAS = Quotas(Limits(header_size=600, header_count=20))  # which short inputs can exceed
# These go on as they do from an HTTP/1 caller, though h11 refuses them.
ODD_VALUE, ODD_TARGET = re.compile(rb"[\v\f]"), re.compile(rb"[\x80-\xff]")

_TRAILERS = f.head([("x-sum", "1")])
_ODD = [("cookie", "a=1"), ("te", "trailers"), ("host", "app"), ("cookie", "b=2"), ("x", " y ")]
_ENCODER = hpack.Encoder()
_CONTROL = f.settings((4, 9), (3, 1), (5, 20_000)) + f.window(1) + f.window(1, 1) + f.ping()
SEEDS = [
    f.head([*f.GET, *_ODD]) + f.head(f.GET, 3) + f.reset(3),
    f.head([*f.POST, f.length(5)], end=False) + f.data(b"he", end=False) + f.data(b"llo"),
    f.head([*f.POST, ("trailer", "x-sum")], end=False)
    + f.data(b"0\r\n\r\n", end=False)
    + _TRAILERS,
    b"".join(f.head_of(_ENCODER.encode([*f.GET, *_ODD]), each) for each in (1, 3, 5)),
    f.frame(f.HEADERS, f.PADDED | f.HAS_PRIORITY, 1, f.padded(bytes(5) + f.block(f.POST[:2]), 2))
    + f.frame(f.CONTINUATION, f.END_HEADERS, 1, f.block(f.POST[2:]))
    + f.frame(f.DATA, f.PADDED | f.END_STREAM, 1, f.padded(b"body", 3)),
    f.head([(":method", "CONNECT"), (":authority", "app:1")], end=False) + _CONTROL,
    f.head([(":status", "103")], end=False)
    + f.head([*f.OK, f.length(2)], end=False)
    + f.data(b"ok"),
    f.head(f.OK, end=False) + f.data(b"ok", end=False) + _TRAILERS + f.head(f.OK, 5) + f.goaway(3),
]
FRAGMENTS = [
    *(bytes([each]) for each in b"\r\n\0\t :A\x20\x3f\x7f\x80\xbe\xff"),
    *(f.block([(name, b"1")]) for name in sorted(HOP_BY_HOP)),
    *(f.block([each]) for each in [*f.POST, *f.OK, *_ODD, f.length(0), ("x", "a\r\nb: c")]),
    *(f.data(b""), f.data(b"x", end=False), f.reset(), f.goaway(1), f.window(f.MOST, 1), _TRAILERS),
]


class Recorded(Stream):
    def __init__(self, session, number, as_server):
        super().__init__(session, number, 0)
        self.as_server, self.message, self.length, self.body = as_server, None, None, b""

    def read_head(self, packed):
        read = read_request(packed) if self.as_server else read_response(packed)
        self.message, self.length, _ = read
        if getattr(self.message, "status", 200) >= 200:
            self.has_head, self.left = True, self.length

    def advance(self):
        if self.error is None:
            self.body += self.take()
            assert self.ended or not self.length or len(self.body) < self.length

    def summary(self):
        message = self.message and {x: getattr(self.message, x) for x in self.message.__slots__}
        if message:
            message["headers"] = self.message.headers.packed
        body = self.body + b"".join(self.arrived)
        state = self.ended, self.window, self.send_window, repr(self.error)
        return self.number, message, body, self.trailers.packed, state


def play(pieces, as_server):
    """Gives the streams, and all else that the bytes have brought about."""
    streams, violation = [], None

    def accept(number):
        streams.append(Recorded(session, number, as_server))
        return streams[-1]

    session = Session(QUOTAS, accept if as_server else None, 0)
    for number in () if as_server else (1, 3, 5):
        session.last_stream = number
        accept(number).send_fields(b":method: GET", end=number < 5)
    try:
        for piece in pieces:
            behind = True
            while behind:
                behind, piece = session.receive(piece, 0), b""
                while session.touched:
                    session.touched.popitem()[0].advance()
    except Violation as error:
        violation = error.code, str(error)
        assert type(error) is Violation, "a stream's error has ended the connection"
    summaries = [each.summary() for each in streams]
    return streams, (violation, summaries, list(session.streams), b"".join(session.pending))


def check(data, cuts, greeted=True):
    """`greeted` puts a sound start of the connection before `data`."""
    for as_server in (True, False):
        start = (f.PREFACE * as_server + f.settings()) * greeted
        streams, outcome = play([start + data], as_server)
        assert play(packets(start + data, cuts), as_server)[1] == outcome
        for stream in streams:
            if stream.ended:
                _check_message(stream, as_server)


def _check_message(stream, is_request):
    headers, trailers = stream.message.headers, stream.trailers
    body = stream.body + stream.take()
    assert stream.length in (None, len(body))
    for each in (headers, trailers):
        assert CLEAN.fullmatch(each.packed)
        assert not {name for name, _ in each.fields()} & HOP_BY_HOP
    assert [int(each) for each in headers.all("content-length")] in ([], [len(body)])
    assert "content-length" not in trailers and "host" not in trailers
    if is_request:
        _check_as_http1(stream.message, body, trailers)


def _check_as_http1(request, body, trailers):
    method, target, packed = encode(request.method), encode(request.target), request.headers.packed
    if ODD_VALUE.search(packed + trailers.packed) or ODD_TARGET.search(target):
        return
    fields, framed = request.headers.fields(), body
    if trailers.packed or (body and "content-length" not in request.headers):
        packed, framed = announcing_chunks(request.headers), chunk(body) + last_chunk(trailers)
        fields = [*(x for x in fields if x[0] != b"content-length")]
        fields.append((b"transfer-encoding", b"chunked"))
    reader = h11.Connection(h11.SERVER)
    reader.receive_data(b"%b %b HTTP/1.1%b\r\n\r\n%b" % (method, target, packed, framed))
    read, pieces = reader.next_event(), []
    assert (read.method, read.target, list(read.headers)) == (method, target, fields)
    while isinstance(event := reader.next_event(), h11.Data):
        pieces.append(event.data)
    assert (b"".join(pieces), list(event.headers)) == (body, trailers.fields())
    assert reader.trailing_data[0] == b""
