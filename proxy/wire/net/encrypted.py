"""TLS between a socket and a `Channel`, on the standard library's `SSLObject`.

The event loops' own TLS reads up to 256 KiB at a time into buffers that never shrink and that no
limit can count, and cannot shut only one side. This holds at most one unfinished record.
"""

import asyncio
import contextlib
import ssl
from collections.abc import Callable, Iterable
from typing import Any, cast

from proxy.policy.settings import KIB
from proxy.wire.net.channel import Channel, send_pieces

# The most that a record holds. OpenSSL gets one at a time, since its buffers never shrink.
RECORD = 16 * KIB
RECORD_HEADER = 5  # bytes, of which the last two are the length of the rest


class Encrypted(Channel):
    """The protocol of the socket's transport, and a transport to the `inner` channel.

    `on_handshake` is called once, with the error if there is one. Nothing that `inner` writes goes
    out before that has returned, so it may still `abort`.
    """

    __slots__ = (
        *("session", "shaking_hands", "_inner", "_incoming", "_outgoing", "_on_handshake"),
        *("_backlog", "_error", "_header", "_record_left", "_reads", "_writes"),
    )

    def __init__(
        self,
        inner: Channel,
        context: ssl.SSLContext,
        server_name: str | None,
        on_handshake: Callable[["Encrypted", OSError | None], None],
    ) -> None:
        """With no `server_name`, it is the server."""
        super().__init__(inner.memory)
        self._inner: Channel | None = inner
        self._incoming, self._outgoing = ssl.MemoryBIO(), ssl.MemoryBIO()
        self.session = context.wrap_bio(
            self._incoming, self._outgoing, server_name is None, server_name
        )
        self._on_handshake: Callable[[Encrypted, OSError | None], None] | None = on_handshake
        self.shaking_hands = True
        self._backlog = b""  # written during a handshake
        self._error: OSError | None = None
        self._header = b""  # the part of a record's header that has come
        self._record_left = 0  # the bytes of a record that have not
        self._reads = self._writes = True  # until that side's close_notify

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.get_protocol().connection_made(cast(asyncio.Transport, self))
        if not self.session.server_side:  # the client speaks first
            self._receive(b"")

    def buffer_updated(self, nbytes: int) -> None:
        self._receive(self.memory.scratch[:nbytes])

    def eof_received(self) -> bool:
        """Many peers close with no close_notify, so between records that counts as one."""
        reads, self._reads = self._reads, False
        if not self.shaking_hands and reads:
            if self._header or self._record_left:
                self._error = ConnectionResetError()
                self.abort()
            elif not self.get_protocol().eof_received():
                self.close()
        return not self.shaking_hands

    def connection_lost(self, exc: Exception | None) -> None:
        if self.shaking_hands:
            self._handshake_ended(ConnectionResetError())
        try:
            self.get_protocol().connection_lost(self._error or exc)
        finally:
            self._inner = None  # it refers back to us

    def pause_writing(self) -> None:
        self.get_protocol().pause_writing()

    def resume_writing(self) -> None:
        self.get_protocol().resume_writing()

    def decrypt(self, data: bytes | memoryview) -> bytes:
        """Gives all that can be read so far. An error is left for `_receive` to act on."""
        session, incoming, pieces = self.session, self._incoming, []
        at, size = 0, len(data)
        while self._reads and self._error is None:
            # Cut at the record's end, since to read one that is not whole costs an exception.
            start, at = at, self._end_of_record(data, at)
            incoming.write(data[start:at])
            try:
                if self.shaking_hands:
                    session.do_handshake()
                    self._handshake_ended(None)
                while self._reads and incoming.pending:
                    pieces.append(piece := session.read(RECORD))
                    self._reads = bool(piece)
            except ssl.SSLWantReadError:
                pass
            except ssl.SSLZeroReturnError:
                self._reads = False
            except OSError as error:
                self._error = error
            if at == size:
                break
        return b"".join(pieces)

    def write(self, data: bytes | bytearray | memoryview) -> None:
        if self._backlog or self.shaking_hands:
            self._hold_back(data)
            return
        records, rest = [], memoryview(data)
        encrypt, take = self.session.write, self._outgoing.read
        try:
            while rest:
                rest = rest[encrypt(rest[:RECORD]) :]
                records.append(take())
        except ssl.SSLWantReadError:  # the peer is renegotiating
            records.append(take())
            self._hold_back(rest)
        except ssl.SSLError as error:
            self._error = error
            self.abort()
        if len(records) == 1:
            self._send(records[0])
        else:
            send_pieces(self.transport, records)

    def writelines(self, pieces: Iterable[bytes | memoryview]) -> None:
        self.write(b"".join(pieces))

    def write_eof(self) -> None:
        """It is only for a peer that is about to be closed, as TLS 1.2 takes it for the end."""
        if self._writes and not self.shaking_hands:
            self._writes = False
            with contextlib.suppress(ssl.SSLError):  # it would like to read the peer's too
                self.session.unwrap()
            self._send(self._outgoing.read())

    def can_write_eof(self) -> bool:
        return False

    def close(self) -> None:
        self.write_eof()
        self.transport.close()

    def abort(self) -> None:
        self.transport.abort()

    def is_closing(self) -> bool:
        return self.transport.is_closing()

    def is_reading(self) -> bool:
        return self.transport.is_reading()

    def get_extra_info(self, name: str, default: Any = None) -> Any:
        if name == "ssl_object":
            return self.session
        return self.transport.get_extra_info(name, default)

    def get_write_buffer_size(self) -> int:
        return len(self._backlog) + self.transport.get_write_buffer_size()

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        self.transport.set_write_buffer_limits(high, low)

    def get_protocol(self) -> Channel:
        assert self._inner is not None
        return self._inner

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        assert isinstance(protocol, Channel)
        self._inner = protocol

    def _receive(self, data: bytes | memoryview) -> None:
        reads, plain = self._reads, self.decrypt(data)
        if self._error is not None and self.shaking_hands:
            self._handshake_ended(self._error)
        if self._outgoing.pending:
            self._send(self._outgoing.read())
        if self._backlog and not self.shaking_hands and self._error is None:
            backlog, self._backlog = self._backlog, b""
            self.write(backlog)
            if not self.get_write_buffer_size():
                self.resume_writing()
        if plain:
            self.get_protocol().data_received(plain)
        if self._error is not None:
            self.abort()
        elif reads and not self._reads and not self.get_protocol().eof_received():
            self.close()

    def _end_of_record(self, data: bytes | memoryview, at: int) -> int:
        """Of the record that goes on at `at`, or of `data` if that ends first."""
        left, size = self._record_left, len(data)
        if not left:
            start, at = at, at + RECORD_HEADER - len(self._header)
            header = self._header + data[start:at]
            if at > size:
                self._header = header
                return size
            self._header, left = b"", header[3] << 8 | header[4]
        end = at + left if at + left < size else size
        self._record_left = at + left - end
        return end

    def _handshake_ended(self, error: OSError | None) -> None:
        assert self._on_handshake
        on_handshake, self._on_handshake = self._on_handshake, None
        self.shaking_hands, self._writes = False, error is None
        on_handshake(self, error)

    def _hold_back(self, data: bytes | bytearray | memoryview) -> None:
        self._backlog += data
        self.pause_writing()

    def _send(self, records: bytes) -> None:
        if not self.transport.is_closing():
            self.transport.write(records)
