"""Whether a server would serve a new client now. Each check makes connections of its own.

Only a plain "not yet", or no answer, counts against a server. One that refuses our user or our TLS,
or that we do not understand, lets clients in: they may well fare better than the check.
"""

import asyncio
import ssl
import struct
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from enum import StrEnum, auto
from functools import cache

from proxy.policy.settings import TcpUrl

Streams = tuple[asyncio.StreamReader, asyncio.StreamWriter]
Connect = Callable[[], Awaitable[Streams]]

# From "Message Formats" in PostgreSQL's manual.
_SSL_REQUEST = struct.pack("!II", 8, 80877103)
_CANCEL_CODE = struct.pack("!I", 80877102)  # after a length, which varies with the version
_PROTOCOL_3_0 = 196608
_AUTHENTICATION_OK = struct.pack("!cII", b"R", 8, 0)
_TERMINATE = struct.pack("!cI", b"X", 4)
# cannot_connect_now, for which pg_isready says "rejecting"; and a shutdown or crash meanwhile.
_NOT_NOW = {b"C57P03", b"C57P01", b"C57P02"}
_LONGEST_MESSAGE = 30_000  # of those before a login; libpq draws the same line
_EXIT_WITHIN = 0.1  # for the check's server process, which takes a few milliseconds


class Verdict(StrEnum):
    READY = auto()
    DENIED = auto()  # the check was turned away, which the server may have logged
    SILENT = auto()
    CLOSED = auto()  # without an answer, as a balancer does that has no server
    REJECTING = auto()  # PostgreSQL is starting, shutting down or recovering
    LOADING = auto()
    BUSY = auto()  # a script blocks Redis
    MASTERDOWN = auto()  # a Redis replica has lost its primary, and may not serve stale data

    @property
    def lets_in(self) -> bool:
        return self in (Verdict.READY, Verdict.DENIED)


_REDIS_ANSWERS = {
    b"+PONG": Verdict.READY,
    b"-LOADING": Verdict.LOADING,
    b"-BUSY": Verdict.BUSY,
    b"-MASTERDOWN": Verdict.MASTERDOWN,
}


async def check(url: TcpUrl, connect: Connect) -> Verdict:
    """The caller limits the time, and gets whatever `connect` raises."""
    if url.scheme == "postgresql":
        return await _ask(_postgresql, url, connect)
    if url.scheme == "tcp":
        async with _connection(connect):
            return Verdict.READY
    if url.scheme == "rediss":
        return await _ask(_redis_over_tls, url, connect)
    verdict = await _ask(_redis, url, connect)
    if verdict is not Verdict.CLOSED:  # which is also how a port for TLS takes plain text
        return verdict
    verdict = await _ask(_redis_over_tls, url, connect)
    return Verdict.DENIED if verdict.lets_in else verdict


async def is_cancel_request(url: TcpUrl, first_bytes: Callable[[int], Awaitable[bytes]]) -> bool:
    """PostgreSQL's client speaks first, and no first message of its is shorter than this."""
    return url.scheme == "postgresql" and (await first_bytes(8))[4:] == _CANCEL_CODE


@asynccontextmanager
async def _connection(connect: Connect) -> AsyncIterator[Streams]:
    reader, writer = await connect()
    try:
        yield reader, writer
        writer.close()  # in good order, or the server logs a broken connection
    except BaseException:
        writer.transport.abort()
        raise


async def _ask(
    question: Callable[[TcpUrl, Streams], Awaitable[Verdict]], url: TcpUrl, connect: Connect
) -> Verdict:
    async with _connection(connect) as streams:
        try:
            return await question(url, streams)
        except (ssl.SSLError, asyncio.LimitOverrunError):
            return Verdict.DENIED
        except (OSError, EOFError, RuntimeError):  # the last is uvloop's, for a closed transport
            return Verdict.CLOSED


async def _postgresql(url: TcpUrl, streams: Streams) -> Verdict:
    """The server says "not now" before it looks at the user, so no password is needed.

    It logs nothing about a client that leaves when asked for one. TLS is used where it is offered,
    since a server that insists on it would log a refusal.
    """
    reader, writer = streams
    writer.write(_SSL_REQUEST)
    offer = await reader.readexactly(1)
    if offer == b"S":
        await _start_tls(writer, url, _unverified())
    elif offer != b"N":
        return Verdict.DENIED
    user, database = url.user or b"postgres", url.database or b"postgres"
    pairs = b"user\0%b\0database\0%b\0application_name\0retry-proxy\0\0" % (user, database)
    writer.write(struct.pack("!II", 8 + len(pairs), _PROTOCOL_3_0) + pairs)
    message = await _postgresql_message(reader)
    if message == _AUTHENTICATION_OK:  # it trusts us, and has begun a session
        while message[:1] not in (b"Z", b"E", b""):
            message = await _postgresql_message(reader)
        if message[:1] == b"Z":
            writer.write(_TERMINATE)
    if message[:1] in (b"R", b"Z"):
        await _see_exit(streams)
        return Verdict.READY
    is_rejected = message[:1] == b"E" and _NOT_NOW.intersection(message[5:].split(b"\0"))
    return Verdict.REJECTING if is_rejected else Verdict.DENIED


async def _see_exit(streams: Streams) -> None:
    """Until the server closes, the check has one of `max_connections`, perhaps the last."""
    reader, writer = streams
    with suppress(OSError):  # TimeoutError is one
        async with asyncio.timeout(_EXIT_WITHIN):
            if writer.can_write_eof():
                writer.write_eof()
            else:
                writer.close()
            await reader.read(1)


async def _postgresql_message(reader: asyncio.StreamReader) -> bytes:
    """A whole message, or nothing if what comes cannot be one."""
    head = await reader.readexactly(5)
    length = int.from_bytes(head[1:])
    return head + await reader.readexactly(length - 4) if 4 <= length <= _LONGEST_MESSAGE else b""


async def _redis(url: TcpUrl, streams: Streams) -> Verdict:
    """Redis answers NOAUTH before anything else, so without the password it always seems ready."""
    answer = await _command(streams, b"PING")
    if answer == b"-NOAUTH" and url.password:
        login = (url.user, url.password) if url.user else (url.password,)
        await _command(streams, b"AUTH", *login)
        answer = await _command(streams, b"PING")
    return _REDIS_ANSWERS.get(answer, Verdict.DENIED)


async def _redis_over_tls(url: TcpUrl, streams: Streams) -> Verdict:
    await _start_tls(streams[1], url, _verified() if url.password else _unverified())
    try:
        return await _redis(url, streams)
    except (OSError, EOFError):
        return Verdict.DENIED  # it wants a client certificate, and a reset overtook the alert


async def _command(streams: Streams, *words: bytes) -> bytes:
    """The first word of the answer."""
    reader, writer = streams
    strings = b"".join(b"$%d\r\n%b\r\n" % (len(word), word) for word in words)
    writer.write(b"*%d\r\n%b" % (len(words), strings))
    return (await reader.readuntil(b"\r\n"))[:-2].partition(b" ")[0]


async def _start_tls(writer: asyncio.StreamWriter, url: TcpUrl, context: ssl.SSLContext) -> None:
    await writer.start_tls(context, server_hostname=url.address.host.removesuffix("."))


@cache
def _verified() -> ssl.SSLContext:
    return ssl.create_default_context()


@cache
def _unverified() -> ssl.SSLContext:
    """For a check that sends no secret. The client makes its own TLS, and verifies that."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context
