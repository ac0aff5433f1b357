"""Holding a response for a moment, so that it can be judged, retried unseen or kept."""

import sys
import zlib

import brotli

from proxy.engine.attempt import Attempt
from proxy.engine.lag import within
from proxy.engine.message import Response
from proxy.engine.stream import Broken
from proxy.policy.classify import needs_body
from proxy.policy.settings import KIB, MIB, Retry

if sys.version_info >= (3, 14):
    from compression import zstd
else:
    from backports import zstd

SMALL = 64 * KIB
MOST_SEARCHED = MIB  # after decompression

BRIEFLY = 0.05
PROMPTLY = 0.25
FOR_A_SEARCH = 2.0
STREAMING_TYPES = ("event-stream", "ndjson", "jsonl", "json-seq", "eventstream", "x-mixed-replace")


async def hold(attempt: Attempt, retry: Retry) -> None:
    """Turns a small response that breaks off into a failed attempt."""
    response = attempt.response
    assert response is not None
    if response.status == 101:
        return  # what follows is no body
    sized = response.length is not None
    patience = BRIEFLY if sized else 0
    if (retry.when or retry.unless) and needs_body(retry, response.status, response.values):
        if any(kind in response.value("content-type").lower() for kind in STREAMING_TYPES):
            patience = 0
        else:
            patience = FOR_A_SEARCH if sized else PROMPTLY if response.status >= 400 else BRIEFLY
    try:
        await finish(response, patience)
    except Broken as broken:
        attempt.broke_off(broken.fault)


async def finish(response: Response, patience: float) -> None:
    """Reads on until it ends, turns out not to be small, or takes too long."""
    if response.stream is None or not patience or (response.length or 0) > SMALL:
        return
    pieces, size = [response.body], len(response.body)
    try:
        async with within(patience):
            while size <= SMALL:
                pieces.append(await response.stream.read())
                size += len(pieces[-1])
                if not pieces[-1] or size == response.length:
                    response.stream = None
                    break
    except TimeoutError:
        pass
    finally:
        response.body = b"".join(pieces)


def is_small_and_whole(response: Response) -> bool:
    return response.stream is None and len(response.body) <= SMALL


def searchable_text(response: Response) -> str | None:
    if not is_small_and_whole(response):
        return None
    data = _decompress(response.body, response.value("content-encoding").lower())
    return None if data is None else data.decode(errors="replace")


def _decompress(data: bytes, coding: str) -> bytes | None:
    try:
        match coding:
            case "" | "identity":
                return data
            case "gzip" | "x-gzip" | "deflate":
                return zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(data, MOST_SEARCHED)
            case "br":
                return bytes(brotli.Decompressor().process(data, output_buffer_limit=MOST_SEARCHED))
            case "zstd":
                return zstd.ZstdDecompressor().decompress(data, MOST_SEARCHED)
    except (zlib.error, brotli.error, zstd.ZstdError):
        pass
    return None
