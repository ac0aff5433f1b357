"""Decoding one chunked response body, with httptools."""

from types import SimpleNamespace

import httptools

from proxy.engine.stream import Broken
from proxy.policy.outcome import Fault
from proxy.policy.settings import Field
from proxy.wire import fields as rules

_HEAD = b"HTTP/1.1 200\r\nTransfer-Encoding: chunked\r\n\r\n"  # only sets the parser up
_NO_TRAILERS = rules.HOP_BY_HOP | rules.FRAMING


class ChunkReader:
    def __init__(self, framing_limit: int) -> None:
        self.complete = False
        self.overrun = False  # something follows the body
        self._framing_limit = framing_limit
        self._framing_bytes = 0  # received since the body last grew: trailers and extensions
        # The parser refers to these lists and not to us, which spares the garbage collector.
        pieces: list[bytes] = []
        fields: list[Field] = []
        ends: list[None] = []

        def on_message_begin() -> None:
            if ends:
                raise ValueError("a response that nobody asked for")

        self._pieces, self._fields, self._ends = pieces, fields, ends
        self._parser = httptools.HttpResponseParser(
            SimpleNamespace(
                on_message_begin=on_message_begin,
                on_header=lambda name, value: fields.append((name, value)),
                on_body=pieces.append,
                on_message_complete=lambda: ends.append(None),
            )
        )
        self._parser.feed_data(_HEAD)

    @property
    def trailers(self) -> list[Field]:
        return [field for field in self._fields if field[0].lower() not in _NO_TRAILERS]

    def feed(self, data: bytes) -> bytes:
        """Raises `Broken`."""
        try:
            self._parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            if not self._ends:
                raise Broken(Fault.MALFORMED) from None
            self.overrun = True
        self.complete = bool(self._ends)
        body = b"".join(self._pieces)
        self._pieces.clear()
        self._framing_bytes = 0 if body else self._framing_bytes + len(data)
        if self._framing_bytes > self._framing_limit and not self.complete:
            raise Broken(Fault.HEAD_TOO_LARGE)
        return body
