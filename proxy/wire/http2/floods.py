"""An allowance for the frames that cost us work and carry no message.

Honest ones come with traffic: a ping to measure it, a window for it, a cancellation of some of it.
So the allowance grows with each useful frame that we send, and slowly with time.
"""

from proxy.wire.http2.frames import Code, Violation

FULL = 10_000  # points
EACH_SECOND = 2_000
EACH_USEFUL_FRAME = 20

CHEAP = 1  # a cancellation, or a frame that is only read
COSTLY = 10  # a frame that we must answer, or a stream that we must refuse
# It is a rapid reset only if the stream was younger than this, in seconds. Deadlines are longer.
RAPID = 0.02


class Allowance:
    __slots__ = ("_at", "_left", "_useful_frames")

    def __init__(self, now: float) -> None:
        self._left: float = FULL
        self._at, self._useful_frames = now, 0

    def spend(self, cost: int, what: str, useful_frames: int, now: float) -> None:
        """Raises `Violation`."""
        earned = EACH_SECOND * (now - self._at)
        earned += EACH_USEFUL_FRAME * (useful_frames - self._useful_frames)
        self._left = min(FULL, self._left + earned) - cost
        self._at, self._useful_frames = now, useful_frames
        if self._left < 0:
            raise Violation(f"it sends a flood of {what}", Code.ENHANCE_YOUR_CALM)
