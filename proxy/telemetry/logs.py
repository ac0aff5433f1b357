"""The process's one log handler, for our records and for those of libraries.

An exception's text, and whatever a library puts into a message, may quote a request. Neither is
ever written.
"""

import atexit
import errno
import logging
import re
import time
import traceback
from collections import defaultdict
from functools import cache, partial
from pathlib import PurePath

from proxy.policy import settings
from proxy.telemetry.lines import Fields, lines_for
from proxy.telemetry.sink import Sink
from proxy.telemetry.throttle import Throttle

STANDARD_ERROR = 2
REQUESTS = "proxy.requests"  # its level and rate are checked before a record is made
EXIT_PATIENCE = 0.25  # for the last lines to be written
MOST_FRAMES = 20
MOST_CAUSES = 4

_leading_words = re.compile(r"[A-Za-z][A-Za-z ,]{0,80}").match


def level_of(log: settings.Log) -> int:
    return logging.getLevelNamesMapping()[log.level.upper()]


class Handler(logging.Handler):
    def __init__(self, sink: Sink) -> None:
        super().__init__()
        self.sink = sink
        self._users: dict[object, settings.Log] = {}
        self._least = logging.ERROR
        self._throttles: dict[str, Throttle] = defaultdict(partial(Throttle, 0.2, 20))

    def use(self, user: object, log: settings.Log | None) -> None:
        """Services in one process share standard error, so the newest one's settings apply."""
        self._users.pop(user, None)
        if log is not None:
            self._users[user] = log
        self._least = logging.ERROR
        if newest := next(reversed(self._users.values()), None):
            self._least = level_of(newest)
            self.sink.lines = lines_for(newest.format, self.sink.on_terminal)

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < self._least and record.name != REQUESTS:
            return
        fields: Fields
        if record.name.partition(".")[0] == "proxy":
            message, fields = record.getMessage(), getattr(record, "fields", {})
        else:
            words = _leading_words(record.msg) if isinstance(record.msg, str) else None
            message = words[0].rstrip(" ,") if words else "library message"
            fields = {"logger": record.name, "at": _place(record.pathname, record.lineno)}
        if not self._allows(record, fields):
            self.sink.drop("rate")
            return
        if record.exc_info and record.exc_info[1] is not None:
            fields = {**fields, **_describe(record.exc_info[1])}
        self.sink.write(self.sink.lines.line(record.levelname.lower(), message, fields))

    def _allows(self, record: logging.LogRecord, fields: Fields) -> bool:
        # Starting, reloading and stopping happen no more often than an operator asks for them.
        if record.name.startswith((REQUESTS, "proxy.app.")) and not record.exc_info:
            return True
        throttle = self._throttles[f"{record.pathname}:{record.lineno}"]
        return throttle.allows(fields.get("route") or fields.get("upstream"), time.monotonic())


@cache
def installed_handler() -> Handler:
    """It stays for good: without it, Python would print libraries' records unfiltered."""
    handler = Handler(Sink(STANDARD_ERROR))
    logging.getLogger().addHandler(handler)
    logging.getLogger("proxy").setLevel(logging.DEBUG)
    atexit.register(handler.sink.flush, EXIT_PATIENCE)
    return handler


def _describe(error: BaseException) -> Fields:
    frames = [
        f"{_place(frame.f_code.co_filename, line)}:{frame.f_code.co_name}"
        for frame, line in traceback.walk_tb(error.__traceback__)
    ]
    chain: list[str] = []
    link: BaseException | None = error
    while link is not None and len(chain) < MOST_CAUSES:
        code = errno.errorcode.get(link.errno or 0) if isinstance(link, OSError) else None
        chain.append(type(link).__name__ + (f"({code})" if code else ""))
        link = link.__cause__ or link.__context__
    return {"exception": " from ".join(chain), "stack": frames[-MOST_FRAMES:]}


def _place(path: str, line: int) -> str:
    return f"{'/'.join(PurePath(path).parts[-2:])}:{line}"
