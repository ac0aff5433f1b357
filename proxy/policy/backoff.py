"""How long to wait before a retry."""

import math

from proxy.policy.settings import Backoff

# Stretched retries fall on a cubic curve: two within a second, for the brief faults that are most
# common, and the rest in reserve. Doubling would spend four of five in the first three seconds.
CURVE = 3
# They take at most this share of timeout.total, which leaves the last one time for its answer.
TOTAL_SHARE = 0.75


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


def stretched(retry: int, retries: int, draw: float, max_wait: float, total: float) -> float:
    """When `retry` of `retries`, counted from 1, is due: in seconds from the first failure."""
    span = min(max_wait, TOTAL_SHARE * total)
    step = retry if retry >= retries else retry + draw - 0.5 if retry > 1 else 0
    return span * math.pow(step / retries, CURVE)
