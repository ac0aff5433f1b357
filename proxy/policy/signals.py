"""Reading what a response says about waiting, and about the proxies behind it."""

import re
from collections.abc import Callable
from datetime import UTC, datetime
from email.utils import parsedate_to_datetime

from proxy.policy.durations import parse_duration
from proxy.policy.outcome import Stop
from proxy.policy.settings import HeaderWait

NAME = "retry-proxy"

Lookup = Callable[[str], list[str]]  # a lower-case header name to its values

_NUMBER = re.compile(r"[0-9]+(\.[0-9]*)?|\.[0-9]+")
_SPENT = {f"stop={x}" for x in (Stop.RETRIES, Stop.BUDGET, Stop.BREAKER, Stop.CHAIN, Stop.KEY_USED)}
_STANDARD_WAITS = (
    HeaderWait("retry-after-ms", "milliseconds"),
    HeaderWait("retry-after", "seconds"),
    HeaderWait("retry-after", "date"),
)


def retry_after(headers: Lookup, wall_time: float) -> float | None:
    """The wait that the standard headers ask for, if one can be read."""
    for wait in _STANDARD_WAITS:
        if (seconds := stated_wait(wait, headers, wall_time)) is not None:
            return seconds
    return None


def stated_wait(wait: HeaderWait, headers: Lookup, wall_time: float) -> float | None:
    """Of several values the longest counts, since a wait is never cut short."""
    if not (values := headers(wait.header)):
        return None
    if wait.format in ("date", "epoch"):  # by the server's clock, which may not agree with ours
        wall_time = next(filter(None, map(moment_of, headers("date"))), wall_time)
    readings = (_read(text, wait.format, wall_time) for text in values)
    return max((each for each in readings if each is not None and each >= 0), default=None)


def _read(text: str, form: str, wall_time: float) -> float | None:
    if form == "duration":
        return parse_duration(text)
    if form == "date":
        moment = moment_of(text)
        return None if moment is None else moment - wall_time
    if not _NUMBER.fullmatch(text):
        return None
    if form == "epoch":
        return float(text) - wall_time
    return float(text) / 1000 if form == "milliseconds" else float(text)


def moment_of(text: str) -> float | None:
    """An HTTP date or an RFC 3339 one. Without a zone it is UTC, as in asctime dates."""
    for parse in (parsedate_to_datetime, datetime.fromisoformat):
        try:
            moment = parse(text)
            return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
        except (ValueError, OverflowError):
            continue
    return None


def is_replay(headers: Lookup) -> bool:
    return headers("idempotent-replayed") == ["true"]


def inner_proxies(headers: Lookup) -> set[str]:
    """The parameters that other retry-proxies have put in `Proxy-Status`."""
    parameters: set[str] = set()
    for member in ",".join(headers("proxy-status")).split(","):
        name, *rest = map(str.strip, member.split(";"))
        if name == NAME:
            parameters.update(rest)
    return parameters


def has_given_up(parameters: set[str]) -> bool:
    retried = any(each.startswith("retries=") and each != "retries=0" for each in parameters)
    return retried or not _SPENT.isdisjoint(parameters)
