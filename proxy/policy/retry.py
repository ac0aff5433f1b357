"""The verdict on a failed attempt: wait so long and try again, or stop for this reason."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import NamedTuple

from proxy.policy import backoff
from proxy.policy.budget import Budget
from proxy.policy.durations import FOREVER
from proxy.policy.outcome import Failure, Reach, Stop
from proxy.policy.settings import NO_RETRY, Backoff, Policy, Retry, Upstream, UpstreamFallback

READS = frozenset({"GET", "HEAD", "OPTIONS", "TRACE", "QUERY"})
CONDITIONS = ("if-match", "if-none-match", "if-unmodified-since")

# With `fallback.after`, the fallback is asked before any wait that is asked for and is longer.
LONG_WAIT = 1.0

_GATEWAY_LOST_TRACK = (502, 504)
_SAYS_NOT_RUN = (408, 409, 429)


@dataclass(slots=True)
class Traits:
    """What a request's head says about sending it twice."""

    write: bool
    idempotent: bool
    keyed: bool  # it has an Idempotency-Key that the route trusts
    conditional: bool  # a write whose second copy could fail because the first one worked

    @classmethod
    def of(cls, retry: Retry, method: str, headers: Mapping[str, str]) -> "Traits":
        write = method not in READS
        return cls(
            write=write,
            idempotent=method in retry.idempotent_methods,
            keyed=retry.idempotency_key != "ignore" and has_key(headers),
            conditional=write and any(name in headers for name in CONDITIONS),
        )

    @property
    def repeatable(self) -> bool:
        return self.idempotent or self.keyed

    @property
    def repeatable_elsewhere(self) -> bool:
        """Another upstream would not know a key that this one has seen."""
        return self.idempotent and not self.keyed


@lru_cache(64)  # many routes then share one set, which stays in the processor's cache
def repeated_reads(retry: Retry) -> frozenset[str]:
    """The methods that are sure to be sent again after a reset."""
    resends = retry.max_retries and "reset" in retry.errors
    return retry.idempotent_methods & READS if resends else frozenset()


def fallback_policy(policy: Policy, fallback: Upstream) -> Policy:
    """A fallback upstream gets one attempt at each URL, as far as `max_retries` goes."""
    retries = min(policy.retry.max_retries, len(fallback.urls) - 1)
    return Policy(
        retry=replace(policy.retry, max_retries=retries, max_retry_after=0),
        backoff=Backoff(base=0, stretch=False),
        timeout=policy.timeout,
        budget=None,
        breaker=None,
        fallback=UpstreamFallback((), when=policy.failover_conditions),  # the next one's turn
        proxy_status=False,
    )


def passthrough_policy(policy: Policy) -> Policy:
    return Policy(
        retry=NO_RETRY,
        backoff=Backoff(stretch=False),
        timeout=policy.timeout,
        budget=None,
        breaker=None,
        proxy_status=policy.proxy_status,
    )


def has_key(headers: Mapping[str, str]) -> bool:
    return headers.get("idempotency-key", "") not in ("", '""')


def is_keyed_write(method: str, headers: Mapping[str, str]) -> bool:
    return method not in READS and has_key(headers)


def lacks_key(retry: Retry, method: str, headers: Mapping[str, str]) -> bool:
    """Whether this is a write that only a key could make repeatable."""
    return not (method in READS or method in retry.idempotent_methods or has_key(headers))


@dataclass(slots=True)
class Ledger:
    """What has happened to one request so far. A request that just works never gets one."""

    traits: Traits
    max_retries: int
    retries: int = 0  # hedges and resumes included
    tokens: int = 0  # taken from the budget
    last_backoff: float | None = None
    told_to_wait: float = 0  # counts towards max_retry_after
    may_have_run: bool = False
    unheard: bool = False  # a write was sent, and nobody heard how it ended
    gateway_lost_track: bool = False  # the same, one hop further on
    server_error: bool = False  # a 5xx that does not promise that nothing ran

    @property
    def write_may_have_run(self) -> bool:
        return self.traits.write and self.may_have_run

    @property
    def in_doubt(self) -> bool:
        """A gateway's own 502 or 504 says as much, until a later answer takes its place."""
        return self.unheard or (self.gateway_lost_track and self.retries > 0)

    @property
    def may_go_elsewhere(self) -> bool:
        """To a fallback upstream."""
        repeats = self.traits.repeatable_elsewhere and self.may_resend()
        return repeats or not self.write_may_have_run

    def merge(self, other: "Ledger") -> None:
        """What may have happened to the request at another upstream still holds."""
        self.may_have_run |= other.may_have_run
        self.unheard |= other.unheard or other.gateway_lost_track
        self.server_error |= other.server_error

    def record(self, failure: Failure) -> None:
        if failure.reach in (Reach.UNSENT, Reach.UNPROCESSED):
            return
        self.may_have_run = True
        self.unheard |= self.traits.write and failure.reach is Reach.UNKNOWN
        self.gateway_lost_track |= self.traits.write and failure.status in _GATEWAY_LOST_TRACK
        # A 503 says that the request was not handled, which is enough for one that is idempotent.
        self.server_error |= failure.status >= 500 and not (
            self.traits.idempotent and failure.status == 503
        )

    def settle(self) -> None:
        """The upstream has replayed the answer to the one copy that ran."""
        self.unheard = self.gateway_lost_track = self.server_error = False

    def may_hedge(self) -> bool:
        return self.traits.repeatable and self.retries < self.max_retries

    def book_hedge(self) -> None:
        self.retries += 1

    def waited_for_rate(self, seconds: float) -> None:
        self.told_to_wait += seconds

    def take_tokens(self) -> int:
        tokens, self.tokens = self.tokens, 0
        return tokens

    def unbook(self, retries_made: int) -> None:
        """A retry is booked before its wait, and may then be turned away."""
        self.retries = min(self.retries, retries_made)

    def may_resend(self) -> bool:
        if not self.may_have_run:
            return True
        if self.traits.conditional and (self.unheard or self.gateway_lost_track):
            return False
        return self.traits.repeatable

    def would_deny_a_write(self, status: int, unprocessed: bool = False) -> bool:
        """Whether a response would tell the caller that a write did not run, when it may have."""
        unsure = self.in_doubt or (self.server_error and self.traits.write)
        return unsure and (unprocessed or status in _SAYS_NOT_RUN)

    def refuse_denial(self, status: int) -> Failure | None:
        """Such a response is a failure even on a route that does not retry its status."""
        if not self.would_deny_a_write(status):
            return None
        return Failure(Reach.ANSWERED, status=status, final=Stop.NOT_TRANSIENT)


def fails_over(policy: Policy, failure: Failure, failed_attempts: int) -> bool:
    """Whether the fallback is asked before the verdict on a retry."""
    after = policy.fallback.after if policy.fallback else None
    is_final_answer = failure.final is Stop.NOT_TRANSIENT and failure.fault is None
    if after is None or is_final_answer or failure.free or failure.final is Stop.REFUSED:
        return failure.fails_over
    return failure.fails_over or failed_attempts >= after or failure.floor > LONG_WAIT


class Outlook(NamedTuple):
    """What a request that has just failed can expect of the breaker. Times are in seconds."""

    patience: float  # for how much longer it may be held
    time_left: float  # until the fault that it met has lasted for max_wait
    is_open: bool


@dataclass(slots=True)
class Circumstances:
    """What the verdict needs to know beyond the ledger."""

    now: float
    draw: float
    time_left: float = FOREVER
    body_whole: bool = True
    caller_left: bool = False
    room_to_wait: bool = True
    outlook: Outlook | None = None  # None on a route with no breaker


def decide(
    policy: Policy, ledger: Ledger, failure: Failure, budget: Budget | None, facts: Circumstances
) -> Stop | float:
    """Why to stop, or else the seconds to wait, with the retry entered in ledger and budget."""
    if failure.final:
        return failure.final
    if facts.caller_left:
        return Stop.CALLER_LEFT
    if not ledger.may_resend():
        return Stop.NOT_REPEATABLE
    if not facts.body_whole:
        return Stop.BODY
    if failure.free:
        return 0.0
    outlook = facts.outlook
    if failure.unreachable and outlook and outlook.patience > 0:
        return 0.0  # the breaker does the waiting, and the upstream has seen nothing
    if ledger.retries >= ledger.max_retries:
        return Stop.RETRIES if ledger.max_retries else Stop.DISABLED
    is_open = outlook is not None and outlook.is_open
    # Short of an open breaker, an upstream that names its own time has the say.
    time_to_retry = outlook.time_left if outlook and (is_open or not failure.floor) else FOREVER
    if time_to_retry <= 0:
        return Stop.BREAKER
    if ledger.told_to_wait + failure.floor > policy.retry.max_retry_after:
        return Stop.RETRY_AFTER
    pause = backoff.delay(policy.backoff, ledger.retries, ledger.last_backoff, facts.draw)
    pause = min(pause, time_to_retry)
    if failure.floor + pause >= facts.time_left:
        return Stop.DEADLINE
    if not facts.room_to_wait:
        return Stop.OVERLOADED
    paced = is_open or (failure.too_many and policy.rate_limit is not None)
    if budget is not None and not (paced or failure.idle_close):
        if not budget.take(facts.now):
            return Stop.BUDGET
        ledger.tokens += 1
    ledger.retries += 1
    ledger.last_backoff = pause
    ledger.told_to_wait += failure.floor
    return failure.floor + pause
