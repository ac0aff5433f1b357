"""A response's body as text, for `when.body`."""

import asyncio
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor

from proxy.message.heads import Response
from proxy.policy.settings import MIB

MOST_SEARCHED = MIB  # after decompression

# A few bytes can take milliseconds to expand. One thread holds one such body at a time.
_expander = ThreadPoolExecutor(1, "decompress")


async def text_of(response: Response) -> str | None:
    """None if its coding is unknown or its bytes are damaged."""
    data: bytes | None = response.body
    coding = response.headers.joined("content-encoding").lower()
    if data and coding not in ("", "identity"):
        data = await asyncio.get_running_loop().run_in_executor(_expander, _expand, data, coding)
    return None if data is None else data.decode(errors="replace")


def _expand(data: bytes, coding: str) -> bytes | None:
    import brotli

    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd

    try:
        match coding:
            case "gzip" | "x-gzip" | "deflate":
                return zlib.decompressobj(zlib.MAX_WBITS | 32).decompress(data, MOST_SEARCHED)
            case "br":
                start = brotli.Decompressor().process(data, output_buffer_limit=MOST_SEARCHED)
                return bytes(start[:MOST_SEARCHED])
            case "zstd":
                return zstd.ZstdDecompressor().decompress(data, MOST_SEARCHED)
    except (zlib.error, brotli.error, zstd.ZstdError):
        pass
    return None
