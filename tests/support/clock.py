"""Real sockets, on a clock that moves only while there is nothing else to do.

So a timeout fires because a peer is silent, and never because the machine is busy. A test gets
this event loop by asking for the `clock` fixture.
"""

import asyncio
import selectors


class _Selector(selectors.DefaultSelector):
    now = 0.0
    skipping = False

    def select(self, timeout=None):
        events = super().select(0 if self.skipping else timeout)
        if not events:
            self.now += timeout or 0
        return events


class IdleClockLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _Selector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now

    async def skip(self, seconds):
        """Lets that much time pass at once. Timers fire in order, and sockets are served."""
        self._clock.skipping = True
        try:
            await asyncio.sleep(seconds)
        finally:
            self._clock.skipping = False
