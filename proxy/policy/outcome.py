"""The fixed vocabulary for how an attempt failed and why retrying stopped."""

from dataclasses import dataclass
from enum import Enum, StrEnum, auto

from proxy.policy.settings import ErrorKind


class Ending(Enum):
    """What an attempt tells the breaker."""

    ANSWERED = auto()
    DECLINED = auto()  # a 4xx that is retried, and names no wait
    FAILED = auto()
    TIMED_OUT = auto()
    ABANDONED = auto()  # its caller stopped waiting
    NO_NEWS = auto()  # it says nothing about the upstream's answers, as when it could not connect


class Stop(StrEnum):
    """Why a request got no further attempt. Shared by `Proxy-Status`, logs and metrics."""

    RETRIES = auto()  # all of max_retries were used
    DISABLED = auto()  # the route or the caller allows no retries
    BUDGET = auto()
    BREAKER = auto()
    DEADLINE = auto()  # timeout.total
    RETRY_AFTER = auto()  # the upstream asked for a wait beyond max_retry_after
    NOT_REPEATABLE = auto()
    NOT_TRANSIENT = auto()
    BODY = auto()  # the request body was not kept
    CHAIN = auto()  # a retry-proxy further in has given up
    KEY_USED = auto()  # its Idempotency-Key has run, and there is no answer to replay
    OVERLOADED = auto()  # one of our own queues or resources is full
    RATE_LIMIT = auto()
    FAILOVER = auto()  # fallback.after or fallback.when
    CALLER_LEFT = auto()
    BROKEN_OFF = auto()  # the caller has part of a response that could not be completed
    REFUSED = auto()  # the request is at fault


class Line(StrEnum):
    """What a request can be held by."""

    BREAKER = auto()
    BULKHEAD = auto()
    RATE_LIMIT = auto()
    CONNECTIONS = auto()


class Fault(Enum):
    """An attempt that brought no response. `label` is the error type from RFC 9209."""

    REFUSED = "connection_refused", "connect", 502, "The upstream accepted no connection."
    UNROUTABLE = "destination_ip_unroutable", "connect", 502, "The upstream cannot be reached."
    DNS = "dns_error", "connect", 502, "The upstream's name could not be resolved."
    PROHIBITED = "destination_ip_prohibited", None, 502, "The address is not a public one."
    CONNECT_TIMEOUT = "connection_timeout", "connect", 504, "Connecting to the upstream timed out."
    TLS = "tls_protocol_error", "connect", 502, "TLS with the upstream could not be set up."
    CERTIFICATE = "tls_certificate_error", None, 502, "The upstream's certificate is not trusted."
    PROXY_UNREACHABLE = (
        "destination_unavailable",
        "connect",
        502,
        "No connection could be made to the forward proxy.",
    )
    PROXY_FAILED = "destination_unavailable", "connect", 502, "The forward proxy gave no tunnel."
    PROXY_LOGIN = "proxy_configuration_error", None, 502, "The forward proxy wants a valid login."
    PROXY_DENIED = "http_request_denied", None, 502, "The forward proxy denies this upstream."
    PROXY_MALFORMED = "http_protocol_error", None, 502, "The forward proxy's answer is not HTTP/1."
    RESET = "connection_terminated", "reset", 502, "The upstream closed without answering."
    CUT_SHORT = "http_response_incomplete", "reset", 502, "The upstream's response broke off."
    UNPROCESSED = "connection_terminated", None, 503, "The upstream turned the request away unread."
    TIMEOUT = "http_response_timeout", "timeout", 504, "No answer came within timeout.attempt."
    STALLED = "connection_write_timeout", "timeout", 504, "The upstream stopped reading the body."
    DEADLINE = "http_response_timeout", None, 504, "No answer came within timeout.total."
    IDLE = "connection_read_timeout", None, 504, "The upstream was silent for timeout.idle."
    MALFORMED = "http_protocol_error", None, 502, "The upstream's response is not valid HTTP."
    NOT_HTTP2 = "http_protocol_error", None, 502, "The upstream does not speak HTTP/2."
    HEAD_TOO_LARGE = (
        "http_response_header_section_size",
        None,
        502,
        "The upstream's response head is larger than limits.header_size.",
    )
    EXHAUSTED = "proxy_internal_error", None, 503, "The proxy is out of files, ports or disk."
    CALLER_STALLED = "http_request_error", None, 408, "The request body stopped arriving."
    BAD_BODY = "http_request_error", None, 400, "The request body is malformed or incomplete."

    def __init__(self, label: str, kind: ErrorKind | None, status: int, detail: str) -> None:
        self.label = label
        self.kind = kind  # its name in `retry.errors`; None is never retried
        self.status = status
        self.detail = detail


class Reach(Enum):
    """How far a failed attempt got, which decides whether a write may have run."""

    UNSENT = auto()
    UNPROCESSED = auto()  # the upstream has said that nothing ran
    ANSWERED = auto()
    UNKNOWN = auto()  # sent, and no whole answer came


@dataclass(slots=True)
class Failure:
    reach: Reach
    fault: Fault | None = None
    status: int = 0  # where there was a response
    final: Stop | None = None  # why it is not transient
    floor: float = 0  # the wait that the upstream asked for
    hung: bool = False  # this one attempt took most of the route's timeout.total
    grpc_status: str | None = None  # one that the route calls transient; `status` is its meaning
    free: bool = False  # a first proof that nothing ran, as at any graceful close of HTTP/2
    fails_over: bool = False  # it fits fallback.when
    idle_close: bool = False  # a reset on a connection that had sat idle; many can come at once

    def merge(self, other: "Failure") -> None:
        """What a hedge's rival was told still holds."""
        self.floor = max(self.floor, other.floor)
        if other.final is Stop.CHAIN:
            self.final = other.final

    @property
    def cause(self) -> str:
        return self.fault.name.lower() if self.fault else self.grpc_status or str(self.status)

    @property
    def unreachable(self) -> bool:
        return self.fault is not None and self.fault.kind == "connect"

    @property
    def too_many(self) -> bool:
        """Some APIs say so in another status than 429, and then they name a wait."""
        return self.status == 429 or (self.floor > 0 and self.status < 500)

    @property
    def timed_out(self) -> bool:
        return self.hung or (self.fault is not None and self.fault.kind == "timeout")

    @property
    def blames_upstream(self) -> bool:
        """Whether it says that the upstream, though reachable, is unwell."""
        if self.fault is Fault.UNPROCESSED:
            return not self.free
        if self.fault is not None:
            return self.timed_out or (self.fault.kind == "reset" and not self.idle_close)
        return (self.status >= 500 or self.grpc_status is not None) and not self.final


# The proxy's or the caller's doing. A deadline counts only where the attempt `hung`.
_NOT_THE_REPLICAS = (Fault.EXHAUSTED, Fault.CALLER_STALLED, Fault.BAD_BODY, Fault.DEADLINE)


def blames_replica(failure: Failure | None, status: int) -> bool:
    """Whether another replica might have done better, even where no retry is allowed."""
    if failure is not None and failure.fault is not None:
        return failure.hung or not (failure.free or failure.fault in _NOT_THE_REPLICAS)
    return status >= 500 or (failure is not None and failure.grpc_status is not None)
