"""Finishing a download that breaks off, without ever joining two versions of a file."""

import re
from collections.abc import Awaitable, Callable, Sequence

from proxy.engine.attempt import Attempt
from proxy.message.headers import encode
from proxy.message.heads import Request, Response
from proxy.message.stream import Broken, Stream
from proxy.policy.outcome import Fault, Stop
from proxy.policy.settings import Field

# Is given the attempt that broke off, why, and the fields that ask for the rest.
Resume = Callable[[Attempt, Fault, Sequence[Field]], Awaitable[Attempt | Stop]]

_CONTENT_RANGE = re.compile(r"bytes ([0-9]{1,19})-([0-9]{1,19})/([0-9]{1,19}|\*)", re.IGNORECASE)


def make_resumable(request: Request, attempt: Attempt, response: Response, resume: Resume) -> None:
    if request.method != "GET" or response.status not in (200, 206):
        return
    etags = response.headers.all("etag")
    if len(etags) != 1 or not etags[0].startswith('"'):
        return
    if response.transfer_coded:
        return
    if response.status == 200:
        end = response.length
        response.stream = Resumable(resume, attempt, response, 0, end, end)
    elif span := _span(response):
        response.stream = Resumable(resume, attempt, response, *span)


def _span(response: Response) -> tuple[int, int, int | None] | None:
    """Start, end (exclusive) and the size of the whole file, if known."""
    found = _CONTENT_RANGE.fullmatch(response.headers.joined("content-range"))
    if found is None:
        return None
    start, end = int(found[1]), int(found[2]) + 1
    if end <= start or response.length not in (None, end - start):
        return None
    return start, end, None if found[3] == "*" else int(found[3])


class Resumable:
    def __init__(
        self,
        resume: Resume,
        attempt: Attempt,
        response: Response,
        start: int,
        end: int | None,
        size: int | None,
    ) -> None:
        self._ask_again = resume
        self._attempt = attempt
        self._stream: Stream | None = response.stream
        self._version = self._version_of(response)
        self._offset = start + len(response.body)
        self._end = end
        self._size = size
        self._joined = False

    async def read(self) -> bytes:
        while True:
            try:
                chunk = await self._stream.read() if self._stream else b""
                if not chunk and self._joined and self._offset != self._end:
                    raise Broken(Fault.CUT_SHORT)
            except Broken as broken:
                chunk = await self._resume(broken)
                if not chunk:
                    continue
            self._offset += len(chunk)
            if self._joined and self._end is not None and self._offset > self._end:
                raise Broken(Fault.MALFORMED)
            return chunk

    async def _resume(self, broken: Broken) -> bytes:
        """Switches to a stream of the rest, and gives what came with its head."""
        last = b"" if self._end is None else b"%d" % (self._end - 1)
        fields = (
            (b"Range", b"bytes=%d-%s" % (self._offset, last)),
            (b"If-Range", encode(self._version[0])),
        )
        attempt = await self._ask_again(self._attempt, broken.fault, fields)
        if isinstance(attempt, Stop) or (rest := attempt.response) is None:
            raise broken
        span = _span(rest) if rest.status == 206 else None
        if span is None or not self._continues(rest, *span):
            raise broken
        self._attempt = attempt
        self._stream, self._joined = rest.stream, True
        self._size = self._size or span[2]
        self._end = self._end or self._size
        return rest.body

    def _continues(self, rest: Response, start: int, end: int, size: int | None) -> bool:
        if self._version_of(rest) != self._version or start != self._offset:
            return False
        if self._size is not None and size not in (None, self._size):
            return False
        wanted_end = self._end or size
        return wanted_end is not None and end <= wanted_end

    @staticmethod
    def _version_of(response: Response) -> tuple[str, str, bool]:
        coding = response.headers.joined("content-encoding").lower()
        return response.headers.joined("etag"), coding, response.transfer_coded
