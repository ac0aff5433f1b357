"""Where log lines leave the process. Only its own thread ever waits for the reader."""

import os
import select
import threading
import time
from collections import deque

from proxy.telemetry.lines import JsonLines, Lines

MOST_QUEUED = 16_384
BATCH = 1024
GATHER = 0.02  # waking the thread for each line would cost more than the line does
REPORT_EVERY = 10.0  # how many lines were dropped


class Sink:
    def __init__(self, descriptor: int) -> None:
        self.lines: Lines = JsonLines()
        self.dropped = {"rate": 0, "blocked": 0}
        # Not sys.stderr: a thread that is stuck there holds a lock that Python needs to exit.
        self._descriptor = descriptor
        self._queue: list[str] = []  # the thread takes from its front only what it has copied
        self._flushes: deque[threading.Event] = deque()
        self._work = threading.Event()
        self._hurry = threading.Event()
        self._reported = dict(self.dropped)
        self._report_at = 0.0
        threading.Thread(target=self._run, name="log", daemon=True).start()

    def on_terminal(self) -> bool:
        return os.isatty(self._descriptor)

    def write(self, line: str) -> None:
        if len(self._queue) >= MOST_QUEUED:
            self.drop("blocked")
            return
        self._queue.append(line)
        if not self._work.is_set():
            self._work.set()

    def drop(self, reason: str) -> None:
        self.dropped[reason] += 1
        if not self._work.is_set():
            self._work.set()

    def flush(self, patience: float) -> None:
        done = threading.Event()
        self._flushes.append(done)
        self._work.set()
        self._hurry.set()
        done.wait(patience)

    def _run(self) -> None:
        while True:
            self._work.wait(None if self.dropped == self._reported else 1)
            self._hurry.wait(GATHER)
            self._work.clear()
            self._hurry.clear()
            flushes = [self._flushes.popleft() for _ in range(len(self._flushes))]
            for left in range(len(self._queue), 0, -BATCH):
                batch = self._queue[: min(left, BATCH)]
                del self._queue[: len(batch)]
                if not self._send("".join(batch)):
                    self.dropped["blocked"] += len(batch)
            if flushes or time.monotonic() >= self._report_at:
                self._report_drops()
            for done in flushes:
                done.set()

    def _report_drops(self) -> None:
        for reason, total in dict(self.dropped).items():
            if count := total - self._reported[reason]:
                fields = {"count": count, "reason": reason}
                self._send(self.lines.line("warning", "log lines dropped", fields))
                self._reported[reason] = total
                self._report_at = time.monotonic() + REPORT_EVERY

    def _send(self, text: str) -> bool:
        data = memoryview(text.encode(errors="replace"))
        while data:
            try:
                data = data[os.write(self._descriptor, data) :]
            except BlockingIOError:  # whoever shares the descriptor has made it non-blocking
                select.select([], [self._descriptor], [])
            except OSError:
                return False
        return True
