"""What a measurement asks of whichever proxy it runs."""

from dataclasses import dataclass
from pathlib import Path

from bench.processes import HOST

KEY_RATE = 10_000  # a second, for each credential; no case reaches it
HEALTH_PATH = "/healthz"
CHECK_EVERY = 2


@dataclass(frozen=True)
class Options:
    """What an operator who knew the traffic would configure. Times are seconds."""

    attempt_timeout: float | None = None
    hedge_after: float | None = None
    rate_limited: bool = False
    backoff: float = 0.1
    rate_per_key: bool = False
    routes: int = 0
    services: bool = False  # each route strips its prefix, and ours mounts a recipe there
    tcp: str = ""  # the scheme of an upstream whose bytes are passed on unread
    http2: bool = False  # on both sides
    access_log: bool = False
    ca_file: Path | None = None  # set where the upstream speaks TLS
    identity: Path | None = None  # the proxy's key and certificate, where callers speak TLS
    collector: int | None = None  # the port of an OTLP receiver
    hosts: tuple[str, ...] = (HOST,)  # the upstream's addresses, which share a port
    leave_out_after: int = 3  # a peer leaves an address out after so many failures; 0 is never
    leave_out_for: int = 30
    health_checks: bool = False

    @property
    def give_up_ms(self) -> int:
        """For proxies that cannot hedge, the nearest thing is to time out and try again."""
        return int(1000 * (self.attempt_timeout or self.hedge_after or 60))

    @property
    def several(self) -> bool:
        return len(self.hosts) > 1

    @property
    def prefixes(self) -> list[str]:
        return [route_prefix(number) for number in range(self.routes)]


def route_prefix(number: int) -> str:
    return f"/service{number:04}"
