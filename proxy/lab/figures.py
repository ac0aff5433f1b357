"""What a run cost the callers and the upstream."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from proxy.lab.calls import Call


@dataclass(frozen=True)
class Figures:
    requests: int
    errors: int
    error_percent: float
    fallbacks: int
    p50_seconds: float
    p99_seconds: float
    upstream_requests: int
    load: float  # upstream requests for each caller's request
    writes: int  # that are not idempotent
    duplicates: int  # such writes that the upstream received more than once

    @classmethod
    def of(cls, calls: Sequence[Call]) -> "Figures":
        latencies = [call.latency for call in calls]
        errors = sum(not call.ok for call in calls)
        hits = sum(len(call.hits) for call in calls)
        writes = [call for call in calls if not call.repeatable]
        return cls(
            requests=len(calls),
            errors=errors,
            error_percent=round(100 * errors / (len(calls) or 1), 4),
            fallbacks=sum(call.fell_back for call in calls),
            p50_seconds=round(quantile(latencies, 0.5), 6),
            p99_seconds=round(quantile(latencies, 0.99), 6),
            upstream_requests=hits,
            load=round(hits / (len(calls) or 1), 4),
            writes=len(writes),
            duplicates=sum(len(call.hits) > 1 for call in writes),
        )


def quantile(values: Sequence[float], share: float) -> float:
    return sorted(values)[int(len(values) * share)] if values else 0.0


def load_during(calls: Sequence[Call], lasts: Callable[[float], bool]) -> float:
    """What the upstream received in a stretch of time, for each caller who arrived in it."""
    hits = sum(lasts(hit) for call in calls for hit in call.hits)
    return round(hits / (sum(lasts(call.at) for call in calls) or 1), 4)


def percent(value: float) -> str:
    """A few never round to none, nor most to all."""
    if 0 < value < 0.05:
        return "<0.1%"
    if 99.95 <= value < 100:
        return ">99.9%"
    return f"{value:.0f}%" if value in (0, 100) else f"{value:.1f}%"


def latency(seconds: float) -> str:
    return f"{seconds * 1000:.0f}ms" if seconds < 0.9995 else f"{seconds:.1f}s"
