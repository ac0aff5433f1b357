"""Writing a response to a caller."""

import asyncio

from proxy.message.heads import Response
from proxy.message.stream import Broken, Pieces, Stream
from proxy.wire.http1.bodies import announcing_chunks, chunk, last_chunk
from proxy.wire.net.channel import Channel, reset

CLOSE = b"\r\nConnection: close"
KEEP_ALIVE = b"\r\nConnection: keep-alive"


def interim(response: Response) -> bytes:
    return b"HTTP/1.1 %d %b%b\r\n\r\n" % (response.status, response.reason, response.headers.packed)


def opening(
    response: Response, body: bytes, keep_alive: bool, is_1_1: bool, ends: bool = False
) -> bytes:
    """The head, and as much of the body as is given. With `ends`, that is all of it.

    A body that the upstream ends by closing goes in chunks, so that no break can pass for its end.
    HTTP/1.0 has neither chunks nor trailers, and there `keep_alive` needs a length.
    """
    packed, before, after = response.headers.packed, b"\r\n\r\n", b""
    if response.length is None:
        if is_1_1:
            packed = announcing_chunks(response.headers)
            if body:  # framed here, since `chunk` would copy it once more
                before, after = b"\r\n\r\n%x\r\n" % len(body), b"\r\n"
            if ends:
                after += last_chunk(response.trailers)
        else:
            packed = response.headers.without([b"trailer"]).packed
    if not (keep_alive and is_1_1):
        packed += KEEP_ALIVE if keep_alive else CLOSE
    start = b"HTTP/1.1 %d " % response.status
    return b"".join((start, response.reason, packed, before, body, after))


def whole(response: Response, keep_alive: bool, is_1_1: bool) -> bytes:
    return opening(response, response.body, keep_alive, is_1_1, True)


def begin(caller: Channel, response: Response, keep_alive: bool, is_1_1: bool) -> Stream | None:
    """Writes the head, and all that can go with it. Gives what is left for `relay`, if anything."""
    stream = response.stream
    if stream is None:
        if len(response.body) <= caller.memory.read_size():
            caller.write(whole(response, keep_alive, is_1_1))
            return None
        stream, response.body = Pieces(response.body, caller.memory), b""
    caller.write(opening(response, response.body, keep_alive, is_1_1))
    response.relayed, response.body = len(response.body), b""
    return stream


async def relay(
    caller: Channel, response: Response, stream: Stream, is_1_1: bool, idle: float | None
) -> None:
    """At the caller's pace. Raises `Broken`, or TimeoutError if the caller stops reading."""
    chunked = response.length is None and is_1_1
    try:
        while True:
            if caller.blocked:
                async with asyncio.timeout(idle):
                    await caller.drain()
            if not (data := await stream.read()):
                break
            response.relayed += len(data)
            caller.write(chunk(data) if chunked else data)
            del data  # or it would stay for as long as the stream is silent
    except (Broken, asyncio.CancelledError):
        if response.length is None and not chunked:
            reset(caller.transport)  # nothing else would show that the body is not whole
        raise
    if chunked:
        caller.write(last_chunk(response.trailers))
