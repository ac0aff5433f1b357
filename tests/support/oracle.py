"""What must hold of the HTTP/1 readers for any bytes. The tests and `bench.fuzz` both ask it.

The bytes mean the same however they are split. What goes on is clean. And h11 may refuse a message
that we take, as it came or as it goes on, but never finds another body or another end.
"""

import re
from itertools import pairwise
from typing import NamedTuple

import h11

from proxy.message.headers import HOP_BY_HOP, Headers, encode
from proxy.message.heads import Request
from proxy.message.quota import Quotas
from proxy.policy.admission import Refused
from proxy.policy.settings import Limits
from proxy.wire.http1 import answers
from proxy.wire.http1.bodies import Chunked, Sized, announcing_chunks, chunk, last_chunk
from proxy.wire.http1.heads import HeadReader, Malformed, TooLarge
from proxy.wire.http1.requests import CHUNKS, read_request
from proxy.wire.http1.responses import ResponseReader

READER = HeadReader(Quotas(Limits()))
CLEAN = re.compile(rb"(\r\n[^\0-\x20:][^\0-\x1f:]*:[^\0\r\n]*)*")


class Reading(NamedTuple):
    onward: bytes  # the whole message as it would be sent on
    body: bytes
    rest: bytes | None  # None where the connection may not be used again
    details: tuple = ()


def packets(data, cuts):
    edges = sorted({0, len(data), *(each % (len(data) + 1) for each in cuts)})
    return [data[start:end] for start, end in pairwise(edges)]


def read_one_request(pieces):
    """None if it is refused or unfinished."""
    pieces, unread, head = list(pieces), b"", None
    try:
        while head is None and pieces:
            searched, unread = len(unread), (unread + pieces.pop(0)).lstrip(b"\r\n")
            head = read_request(READER, unread, searched) if unread else None
        if head is None:
            return None
        framer = (
            Chunked(READER, True, head.options) if head.length == CHUNKS else Sized(head.length)
        )
        body = framer.feed(unread[head.size :])
        while pieces and not framer.complete:
            body += framer.feed(pieces.pop(0))
    except (Refused, Malformed, TooLarge):
        return None
    if not framer.complete:
        return None
    request = head.request
    _assert_clean(request.headers, framer.trailers, request.upgrade)
    packed, framed = request.headers.packed, body
    if head.length == CHUNKS:
        packed, framed = (
            announcing_chunks(request.headers),
            chunk(body) + last_chunk(framer.trailers),
        )
    packed += b"\r\nConnection: Upgrade" * request.upgrade
    first_line = encode(f"{request.method} {request.target} HTTP/1.1")
    rest = framer.rest + b"".join(pieces) if head.keep_alive else None
    details = request.host, head.sent, head.is_1_1, head.expects_100, request.upgrade
    return Reading(first_line + packed + b"\r\n\r\n" + framed, body, rest, details)


def read_one_response(pieces, method="GET"):
    """The connection ends after the last piece. None if it is refused or cut short."""
    pieces, reader, body = list(pieces), ResponseReader(READER), b""
    reader.expect(Request(method, "/", Headers(), "a"))
    try:
        while pieces and not reader.complete:
            body += reader.feed(pieces.pop(0))
    except (Malformed, TooLarge):
        return None
    if not (reader.complete or reader.ends_with_connection):
        return None
    response = reader.response
    _assert_clean(response.headers, response.trailers)
    response.body = body
    rest = b"" if reader.complete and reader.reusable and not pieces else None
    return Reading(answers.whole(response, True, True), body, rest, (reader.idle_hint,))


def check_request(data, cuts):
    ours = read_one_request([data])
    assert read_one_request(packets(data, cuts)) == ours
    if ours is None:
        return
    again = read_one_request([ours.onward])
    assert again.onward == ours.onward if again else ours.details[0] is None  # it had no Host
    assert _as_h11_reads(ours.onward) in (None, (ours.body, b""))
    if (theirs := _as_h11_reads(data.lstrip(b"\r\n"))) is not None:
        assert theirs[0] == ours.body and ours.rest in (None, theirs[1])


def check_response(data, cuts, method="GET"):
    ours = read_one_response([data], method)
    assert read_one_response(packets(data, cuts), method) == ours
    if ours is None:
        return
    assert read_one_response([ours.onward], method).body == ours.body
    assert _as_h11_reads(ours.onward, method) in (None, (ours.body, b""))
    if (theirs := _as_h11_reads(data, method)) is not None:
        assert theirs[0] == ours.body and ours.rest in (None, theirs[1])


def _assert_clean(headers, trailers, upgrade=False):
    allowed = {b"transfer-encoding", b"upgrade"} if upgrade else {b"transfer-encoding"}
    for each in (headers, trailers):
        assert CLEAN.fullmatch(each.packed)
        assert not {name.lower() for name, _ in each.fields()} & HOP_BY_HOP - allowed
    assert len(headers.all("content-length")) <= 1
    assert not ("content-length" in headers and "transfer-encoding" in headers)


def _as_h11_reads(data, asked_with=None):
    """The body, and what follows it. None if h11 takes no whole message from it."""
    connection, body = h11.Connection(h11.CLIENT if asked_with else h11.SERVER), b""
    if asked_with:
        connection.send(h11.Request(method=asked_with, target="/", headers=[("Host", "a")]))
    connection.receive_data(data)
    connection.receive_data(b"")
    try:
        while not isinstance(event := connection.next_event(), h11.EndOfMessage):
            if isinstance(event, h11.ConnectionClosed):
                return None
            body += getattr(event, "data", b"")
    except (h11.RemoteProtocolError, ValueError):
        return None
    return body, connection.trailing_data[0]
