"""How long to wait before a retry."""

from proxy.policy.settings import Backoff


def ceiling(backoff: Backoff, retry: int) -> float:
    try:
        return min(backoff.max, backoff.base * float(backoff.factor) ** retry)
    except OverflowError:
        return backoff.max if backoff.base else 0.0


def delay(backoff: Backoff, retry: int, last: float | None, draw: float) -> float:
    """The wait before `retry`, counted from 0. `last` is the one before, `draw` is in [0, 1]."""
    top = ceiling(backoff, retry)
    match backoff.jitter:
        case "full":
            return top * draw
        case "equal":
            return top * (1 + draw) / 2
        case "additive":
            return top + backoff.base * draw
        case "decorrelated":
            spread = 3 * (last or backoff.base) - backoff.base
            return min(backoff.max, backoff.base + spread * draw)
        case "none":
            return top
