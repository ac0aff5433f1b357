"""Single values: switches, numbers, durations, sizes, rates and names."""

import re
import warnings
from base64 import b64decode
from dataclasses import replace
from typing import Any

from proxy.config.mistakes import Invalid, suggest
from proxy.config.shapes import OFF, ON, ListOf, Scalar
from proxy.policy.durations import UNITS, format_duration, format_rate, parse_duration
from proxy.policy.regexes import Regex
from proxy.policy.settings import GIB, KIB, MIB, Hedge

MAX_COUNT = 1_000_000_000
MAX_DURATION = 3650 * UNITS["d"]

_DECIMAL = r"(?:[0-9]{1,15}(?:_[0-9]{3}){0,4}(?:\.[0-9]{0,15})?|\.[0-9]{1,15})"
_NUMBER = rf"[+-]?{_DECIMAL}(?:[eE][+-]?[0-9]{{1,2}})?"
_DURATION = rf"0|(?:{_DECIMAL} *(?:[mM][sS]|[smhdSMHD]) *)+"
_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")
_BINARY = {"TiB": 1024 * GIB, "GiB": GIB, "MiB": MIB, "KiB": KIB, "B": 1}
_SIZE_UNITS = {
    **{unit.lower(): size for unit, size in _BINARY.items()},
    **{unit.lower()[:-1]: size for unit, size in _BINARY.items()},  # as Kubernetes writes them
    "kb": 10**3,
    "mb": 10**6,
    "gb": 10**9,
    "tb": 10**12,
}
_PERIODS = {"sec": "s", "second": "s", "min": "m", "minute": "m", "hour": "h", "day": "d"}


def choice(*words: str, **meanings: Any) -> Scalar:
    """One of `words`, which stand for themselves, or of `meanings`."""
    offered = {word: word for word in words} | meanings
    accepted = dict(offered)
    for spellings in (ON, OFF):
        if spellings[0] in offered:
            accepted |= dict.fromkeys(spellings, offered[spellings[0]])

    def parse(text: str) -> Any:
        word = text.strip().lower()
        if word not in accepted:
            raise Invalid(f"is not a choice here; {suggest(word, offered)}")
        return accepted[word]

    shown = {value: word for word, value in offered.items()}
    return Scalar(parse, next(iter(offered)), shown.get, words=tuple(accepted))


def or_off(scalar: Scalar, off: Any = None) -> Scalar:
    """Also takes `off`, and reads zero as the same."""

    def parse(text: str) -> Any:
        return off if text.strip().lower() in OFF else scalar.parse(text) or off

    def show(value: Any) -> Any:
        return "off" if value is None else scalar.show(value)

    return replace(scalar, parse=parse, show=show, words=(*scalar.words, *OFF))


def number(low: float, high: float = MAX_COUNT, whole: bool = False) -> Scalar:
    def parse(text: str) -> float:
        text = text.strip()
        if not re.fullmatch(_NUMBER, text) or (whole and not float(text).is_integer()):
            example = "3" if whole else "1.5"
            raise Invalid(f"is not a {'whole ' * whole}number; write digits, such as {example}")
        if not low <= float(text) <= high:
            raise Invalid(f"is out of range; write a number from {low:,} to {high:,}")
        return int(float(text)) if whole else float(text)

    return Scalar(parse, "3", pattern=_NUMBER, bounds=(low, high))


def count(low: int, high: int = MAX_COUNT) -> Scalar:
    return number(low, high, whole=True)


def _duration(text: str) -> float:
    text = text.strip()
    if re.fullmatch(_NUMBER, text) and float(text) >= 0:
        if amount := float(text):
            digits = f"{amount:.9f}".rstrip("0").rstrip(".")
            raise Invalid(
                f"has no unit; write {digits}s for seconds or {digits}ms for milliseconds"
            )
        return 0.0
    seconds = parse_duration(text)
    if seconds is None:
        raise Invalid("is not a duration; write one like 250ms, 1.5s, 1m30s, 24h or 7d")
    if seconds > MAX_DURATION:
        raise Invalid(f"is too long; write at most {format_duration(MAX_DURATION)}")
    return seconds


def _positive_duration(text: str) -> float:
    if seconds := _duration(text):
        return seconds
    raise Invalid("leaves no time; write a duration above 0")


def _interval(text: str) -> float:
    if (seconds := _duration(text)) < 0.01:
        raise Invalid("is too short; write at least 10ms")
    return seconds


def size(low: int = 0) -> Scalar:
    pattern = rf"({_DECIMAL}) *([A-Za-z]{{0,3}})"

    def parse(text: str) -> int:
        parts = re.fullmatch(pattern, text.strip())
        if not parts or parts[2].lower() not in _SIZE_UNITS:
            raise Invalid("is not a size; write one like 512KiB, 64MiB or 1GiB")
        amount = int(float(parts[1]) * _SIZE_UNITS[parts[2].lower()])
        if amount < low:
            raise Invalid(f"is too small; write at least {_format_size(low)}")
        return amount

    return Scalar(parse, "64MiB", _format_size, pattern=pattern, bounds=(low, 2**62))


def _format_size(amount: int) -> str:
    return next(f"{amount // size}{unit}" for unit, size in _BINARY.items() if amount % size == 0)


def _rate(text: str) -> float | None:
    text = text.strip().lower()
    if text in ("adaptive", *ON):
        return None
    amount, _, period = (part.strip() for part in text.partition("/"))
    period = _PERIODS.get(period, period)
    seconds = UNITS.get(period) or parse_duration(period)
    if not re.fullmatch(_DECIMAL, amount) or not seconds or not float(amount):
        raise Invalid("is not a rate; write adaptive, off, or one like 100/s, 600/m or 5000/h")
    return float(amount) / seconds


def _format_rate(per_second: float | None) -> str:
    return "adaptive" if per_second is None else format_rate(per_second)


def _share(text: str) -> float:
    amount = text.strip().removesuffix("%").strip()
    if re.fullmatch(_NUMBER, amount):
        share = float(amount) / (100 if "%" in text else 1)
        if 0 <= share <= 1:
            return share
    raise Invalid("is not a share; write one from 0% to 100%")


def _hedge_after(text: str) -> Hedge:
    text = text.strip().lower()
    if not text.startswith("p"):
        return Hedge(after=_duration(text))
    if not re.fullmatch(r"p[1-9][0-9]?(\.[0-9]{1,3})?", text):
        raise Invalid("is not a percentile; write one from p1 to p99.999, such as p95")
    return Hedge(percentile=float(text[1:]))


def _format_hedge(hedge: Hedge) -> str:
    return f"p{hedge.percentile:g}" if hedge.after is None else format_duration(hedge.after)


def parse_name(text: str) -> str:
    text = text.strip()
    if not text or len(text) > 200 or _UNPRINTABLE.search(text):
        raise Invalid("is not a name; write 1 to 200 characters on one line")
    return text


def _file(text: str) -> str:
    text = text.strip()
    if not text or _UNPRINTABLE.search(text):
        raise Invalid("is not a file name; write a path, or remove the key")
    return text


def parse_regex(text: str) -> Regex:
    text = text.removesuffix("\n")  # from a `|` or `>` block
    if not text:
        raise Invalid("matches everything; write a regular expression, or remove the key")
    try:
        with warnings.catch_warnings(action="error"):  # [[:digit:]] compiles, and means otherwise
            return Regex(text)
    except (re.error, Warning, OverflowError, RecursionError, ValueError) as error:
        reason = _UNPRINTABLE.sub("?", str(error))  # it quotes the pattern
        raise Invalid(f"is not a regular expression ({reason}); use Python's syntax") from None


def parse_signing_key(text: str) -> bytes:
    encoded = text.strip().removeprefix("whsec_").rstrip("=")
    is_base64 = re.fullmatch(r"[A-Za-z0-9+/]+", encoded) and len(encoded) % 4 != 1
    if not text.strip().startswith("whsec_") or not is_base64:
        raise Invalid("is not a Standard Webhooks secret; write whsec_ and then the key in base64")
    return b64decode(encoded + "==")


SWITCH = choice(on=True, off=False)
AUTO = choice(auto=None, on=True, off=False)
DURATION = Scalar(_duration, "5s", format_duration, pattern=_DURATION, bounds=(0, 0))
POSITIVE_DURATION = replace(DURATION, parse=_positive_duration)
INTERVAL = replace(DURATION, parse=_interval)
TIMEOUT = or_off(DURATION)
RATE = Scalar(_rate, "100/s", _format_rate, words=("adaptive", *ON), pattern=r"[0-9._ ]+/.+")
SHARE = Scalar(_share, "30%", lambda x: f"{100 * x:g}%", pattern=f"{_NUMBER} *%?", bounds=(0, 1))
HEDGE_AFTER = Scalar(
    _hedge_after, "p95", _format_hedge, pattern=f"[pP]{_DECIMAL}|{_DURATION}", bounds=(0, 0)
)
NAME = Scalar(parse_name, "orders")
NAMES = ListOf(NAME, lambda x: tuple(dict.fromkeys(x)), lambda text: text.split(","), True)
FILE = Scalar(_file, "/etc/retry-proxy/file")
REGEX = Scalar(parse_regex, "'try again'", lambda regex: regex.pattern)
BODY = Scalar(
    lambda text: text.encode(errors="surrogateescape"),
    "'{}'",
    lambda body: f"({len(body)} bytes)",
    secret=True,
)
SIGNING_KEYS = ListOf(
    Scalar(parse_signing_key, "${WEBHOOK_SECRET}", lambda _: "(hidden)", secret=True),
    split=lambda text: text.replace(",", " ").split(),
    needs_one=True,
)
