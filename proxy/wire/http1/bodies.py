"""Framing a body, in either direction: by a length, by chunks, or by the end of the connection."""

import re
from collections.abc import Set
from types import SimpleNamespace

import httptools

from proxy.message.headers import NO_HEADERS, Headers, encode
from proxy.wire.http1.heads import (
    SMALL_HEAD,
    HeadReader,
    Malformed,
    TooLarge,
    members,
    without_named,
)

# A response may end all its lines in LF alone. In a request a proxy before us might read that as
# part of an extension, and so see the chunks, and the next request, in other places.
_SIZE = rb"([0-9a-fA-F]{1,16}+)[ \t]*+(?:;[^\0\r\n]*+)?"
_STRICT = re.compile(rb"\r\n%b\r\n" % _SIZE)
_LENIENT = re.compile(rb"\r?\n%b\r?\n" % _SIZE)
_UNFINISHED = re.compile(rb"\r?(?:\n(?:%b\r?)?)?" % _SIZE)

NONE: Set[bytes] = frozenset()
SMALL_CHUNK = 512
RUN = 8  # this many small chunks in one read, and the rest is likely to be more of them
_CHUNKS_FOLLOW = b"HTTP/1.1 200 X\r\nTransfer-Encoding: chunked\r\n"


class Framer:
    """This one takes all that comes, until the connection ends."""

    complete = False
    left = 0  # bytes of the body that are known to come next
    rest = b""  # what came after the body
    trailers = NO_HEADERS

    def feed(self, data: bytes) -> bytes:
        """Gives the part of the body that was in `data`. Raises `Malformed` or `TooLarge`."""
        return data


class Sized(Framer):
    def __init__(self, length: int) -> None:
        self.left = length

    def feed(self, data: bytes) -> bytes:
        if len(data) >= self.left:
            self.complete, self.rest, data = True, data[self.left :], data[: self.left]
        self.left -= len(data)
        return data


class Chunked(Framer):
    """llhttp gets only runs of small chunks. It does not tell where a message ends, and it refuses
    extensions and trailers that every other proxy takes.
    """

    def __init__(self, reader: HeadReader, is_request: bool, options: Set[bytes] = NONE) -> None:
        """`options` are those of the head's `Connection`."""
        self._reader = reader
        self._is_request = is_request
        self._options = options
        self._longest = reader.quotas.limits.header_size  # a size's line, or the trailers
        if is_request:
            self._longest = min(self._longest, SMALL_HEAD)  # they cannot wait for room
        self._between = _STRICT if is_request else None
        self._framing = b"\r\n"  # unfinished. The first chunk has no other's end before it.
        self._in_trailers = False

    def feed(self, data: bytes) -> bytes:
        if len(data) <= self.left:
            self.left -= len(data)
            return data
        pieces, at, searched = [data[: self.left]], self.left, len(self._framing)
        data, self._framing, self.left = self._framing + data, b"", 0
        if not self._in_trailers:
            at, searched = self._read_chunks(data, at, pieces), 0
        self._framing = data[at:]
        if self._in_trailers:
            self._read_trailers(searched)
        elif not _UNFINISHED.fullmatch(self._framing):
            raise Malformed("its chunks are not well formed")
        if len(self._framing) > self._longest or len(self.trailers.packed) > self._longest:
            raise TooLarge("limits.header_size")
        return b"".join(pieces)

    def _read_chunks(self, data: bytes, at: int, pieces: list[bytes]) -> int:
        """From the end of a chunk's data. Gives how far it has come."""
        if self._between is None:
            # Where lines end in CRLF, a lone LF means that a chunk was one byte short.
            if not (first := _LENIENT.match(data)):
                return at
            self._between = _STRICT if first[0].endswith(b"\r\n") else _LENIENT
        between, small = self._between.match, 0
        while at < len(data) and (found := between(data, at)):
            size, at = int(found[1], 16), found.end()
            if not size:
                self._in_trailers = True
                return at - 1 - (data[at - 2] == ord("\r"))  # they follow a line, as in a head
            pieces.append(data[at : at + size])
            at += size
            if size < SMALL_CHUNK and (small := small + 1) == RUN:
                at = _read_run(data, at, pieces)
        self.left = max(0, at - len(data))
        return at

    def _read_trailers(self, searched: int) -> None:
        if not (end := self._reader.end_of_head(self._framing, searched)):
            return
        lines, self.rest, self._framing = self._framing[:end], self._framing[end:], b""
        if lines != b"\r\n\r\n":
            if self._is_request and lines.count(b"\n") > lines.count(b"\r\n"):
                raise Malformed("a line of its trailers ends in LF alone")
            packed = self._reader.read_fields(lines, self._is_request)[1]
            trailers = Headers(packed).without([b"content-length", b"host"])
            self.trailers = without_named(trailers, self._options)
        self.complete = True


def _read_run(data: bytes, at: int, pieces: list[bytes]) -> int:
    """All but the last of the chunks in `data`, at four times the speed. Gives where they end.

    That is a guess, and it was right if llhttp then finds that a last chunk fits there.
    """
    last = [*_STRICT.finditer(data, max(at, len(data) - SMALL_CHUNK))][-1:]
    if not last or not data.startswith(b"\r\n", at):
        return at
    end, run, ended = last[0].start(), list[bytes](), list[None]()
    parser = httptools.HttpResponseParser(
        SimpleNamespace(on_body=run.append, on_message_complete=lambda: ended.append(None))
    )
    try:
        parser.feed_data(_CHUNKS_FOLLOW)
        parser.feed_data(memoryview(data)[at:end])
        parser.feed_data(b"\r\n")
        before = len(ended), len(run)
        parser.feed_data(b"0\r\n\r\n")
    except (httptools.HttpParserError, httptools.HttpParserUpgrade):
        return at
    if not ended or before != (0, len(run)):
        return at
    pieces += run
    return end


def codings_within_chunks(value: bytes) -> list[bytes]:
    """What `Transfer-Encoding` names besides `chunked`."""
    return [each for each in members(value) if each != b"chunked"]


def announcing_chunks(headers: Headers) -> bytes:
    """The packed fields of a message whose body is to go in chunks."""
    if "content-length" in headers:  # HTTP/2 can have one beside trailers
        headers = headers.without([b"content-length"])
    if "transfer-encoding" not in headers:
        return headers.packed + b"\r\nTransfer-Encoding: chunked"
    codings = codings_within_chunks(encode(headers.joined("transfer-encoding")))
    return headers.overridden([(b"Transfer-Encoding", b", ".join([*codings, b"chunked"]))]).packed


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%b\r\n" % (len(data), data) if data else b""


def last_chunk(trailers: Headers) -> bytes:
    return b"0%b\r\n\r\n" % trailers.packed
