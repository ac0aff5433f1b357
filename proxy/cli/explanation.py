"""What `explain` says. Verdicts and waits come from `proxy.policy`, as they do when serving."""

import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from functools import partial
from math import inf

from proxy.cli.forecast import Row, delivery, forecast, protections
from proxy.config import keys
from proxy.config.display import HIDDEN, as_data, one_line
from proxy.policy import grpc
from proxy.policy.admission import Refused, Screen, asked_retries, asked_timeout
from proxy.policy.classify import classify_fault
from proxy.policy.credentials import gets_credentials
from proxy.policy.durations import format_duration
from proxy.policy.outcome import Failure, Fault, Reach, Stop
from proxy.policy.retry import (
    Circumstances,
    Ledger,
    Outlook,
    Traits,
    decide,
    has_key,
    is_keyed_write,
    lacks_key,
    passthrough_policy,
)
from proxy.policy.routing import Router
from proxy.policy.settings import Policy, Retry, Route, Settings, Upstream, UpstreamFallback
from proxy.policy.targets import match_path, target_at

Section = tuple[str, list[Row]]

_NOT_RETRIED = {
    Stop.NOT_TRANSIENT: "it is not in retry.errors",
    Stop.NOT_REPEATABLE: "the request may have run",
    Stop.DISABLED: "no retries are allowed",
    Stop.RETRIES: "no retries are left",
    Stop.RETRY_AFTER: "its wait is above retry.max_retry_after",
    Stop.DEADLINE: "the wait before a retry would pass timeout.total",
}


@dataclass(frozen=True)
class Question:
    method: str
    target: str
    headers: Mapping[str, str]

    @property
    def is_call(self) -> bool:
        return grpc.is_call(self.method, self.headers.get("content-type", ""))


def explain(settings: Settings, question: Question) -> Iterator[Section]:
    path = match_path(question.target)
    request = ("request", f"{question.method} {path}")
    router = Router((route.match, route) for route in settings.routes)
    try:
        route = router.find(question.method, path, question.target, question.headers)
    except Refused as refused:
        yield "Route", [request, ("answer", f"{refused.status}: {refused.detail}")]
        return
    if route is None:
        yield "Route", [request, ("answer", "404: no route matches, and no top-level upstream")]
        return
    upstreams = {upstream.name: upstream for upstream in settings.upstreams}
    upstream = upstreams[route.upstream]
    try:
        sent = Screen(route, upstreams).admit(question.method, question.target, question.headers)
        if question.is_call and sent.startswith(grpc.HEALTH_SERVICE):
            route = replace(route, policy=passthrough_policy(route.policy), passthrough=True)
        policy, tightened = _tighten(route.policy, question)
        if question.is_call and _runs_once(policy, question):
            raise Refused(400, "This route cannot deduplicate a gRPC call.")
    except Refused as refused:
        yield "Route", [request, *_route_rows(route, upstream, path, None)]
        yield "Refused", [("answer", f"{refused.status}: {refused.detail}")]
        return
    http2 = upstream.uses_http2(question.is_call)
    protocol = [("protocol", "gRPC over HTTP/2" if question.is_call else "HTTP/2")] * http2
    yield "Route", [request, *_route_rows(route, upstream, path, sent), *protocol]
    yield "Policy", list(_policy_rows(route.policy))
    if policy.deliver:
        yield "Delivery", list(delivery(policy.deliver))
    else:
        traits = _traits(policy, question)
        yield "Retries", [*_verdicts(policy, traits, question, http2), *tightened]
        others = [upstreams[name] for name in policy.fallback_upstreams]
        yield "Waits and load", list(forecast(policy, traits, others))
    rows = list(protections(policy, upstream, question.method, question.headers))
    if isinstance(fallback := policy.fallback, UpstreamFallback) and not policy.deliver:
        for name in fallback.names:
            gets = gets_credentials(fallback, upstream, upstreams[name])
            said = f"the caller's {'go' if gets else 'do not go'} to {name}"
            rows.append(("credentials", f"{said} (fallback.send_credentials)"))
    if rows:
        yield "Protection", rows


def _route_rows(route: Route, upstream: Upstream, path: str, sent: str | None) -> Iterator[Row]:
    yield "route", route.name + (" (passthrough)" if route.passthrough else "")
    if route.match.mount:
        yield "mounted at", route.match.mount
    match = as_data(keys.MATCH, route.match)
    yield "match", one_line(match) if match else "every request that no earlier route takes"
    yield "upstream", f"{upstream.name}: {', '.join(map(str, upstream.urls))}"
    if route.policy.inject:
        yield "injects faults", str(route.policy.inject)
    if sent is not None:
        targets = (target_at(url, sent.partition("?")[0], path) for url in upstream.urls)
        shown = (re.sub(r"\?.*", f"?{HIDDEN}", target) for target in targets)
        yield "sent as", " or ".join(dict.fromkeys(shown))
    if upstream.set_headers:
        yield "sets", ", ".join(name.decode() for name, _ in upstream.set_headers)
    if upstream.remove_headers:
        yield "removes", ", ".join(sorted(upstream.remove_headers))


def _policy_rows(policy: Policy) -> Iterator[Row]:
    for name, data in as_data(keys.POLICY, policy).items():
        if name == "retry" and isinstance(data, dict):  # too long for one line
            yield from ((f"retry.{key}", one_line(entry)) for key, entry in data.items())
        else:
            yield name, one_line(data)


def _tighten(policy: Policy, question: Question) -> tuple[Policy, list[Row]]:
    """The policy as the caller's headers leave it."""
    rows, headers = [], question.headers
    if (asked := headers.get("retry-proxy-retries")) is not None:
        retries = min(asked_retries(asked), policy.retry.max_retries)
        policy = replace(policy, retry=replace(policy.retry, max_retries=retries))
        rows.append(("Retry-Proxy-Retries", f"max_retries is {retries} for this request"))
    timeouts = {
        "Retry-Proxy-Timeout": asked_timeout(headers.get("retry-proxy-timeout", "0")),
        "grpc-timeout": question.is_call and grpc.read_timeout(headers.get("grpc-timeout", "")),
    }
    for name, seconds in timeouts.items():
        if seconds:
            total = min(seconds, policy.timeout.total or seconds)
            policy = replace(policy, timeout=replace(policy.timeout, total=total))
            rows.append((name, f"timeout.total is {format_duration(total)} for this request"))
    return policy, rows


def _runs_once(policy: Policy, question: Question) -> bool:
    return bool(policy.deduplicate) and is_keyed_write(question.method, question.headers)


def _traits(policy: Policy, question: Question) -> Traits:
    retry, traits = policy.retry, Traits.of(policy.retry, question.method, question.headers)
    traits.idempotent &= not _runs_once(policy, question)
    if retry.idempotency_key == "generate" and lacks_key(retry, question.method, question.headers):
        traits.keyed = True
    return traits


def _verdicts(policy: Policy, traits: Traits, question: Question, http2: bool) -> Iterator[Row]:
    retry = policy.retry
    if _runs_once(policy, question):
        yield "repeatable", "no: it runs once, and a repeat of its key gets the same answer"
    else:
        yield "repeatable", _why_repeatable(retry, traits, question)

    verdict = partial(_verdict, policy, traits)
    yield "no connection", verdict(classify_fault(retry, Fault.REFUSED, sent=False))
    if http2:
        turned_away = classify_fault(retry, Fault.UNPROCESSED, sent=True, had_free=True)
        yield (
            "refused stream",
            f"sent again at once, using up no retry; then {verdict(turned_away)}",
        )
    yield "reset", verdict(classify_fault(retry, Fault.RESET, sent=True))
    if policy.timeout.attempt:
        yield "timeout", verdict(classify_fault(retry, Fault.TIMEOUT, sent=True))
    for name in sorted(retry.grpc_statuses) if question.is_call else ():
        yield name, verdict(Failure(Reach.ANSWERED, status=grpc.MEANINGS[name], grpc_status=name))
    statuses: dict[str, list[int]] = {}
    for status in sorted(retry.statuses | retry.unprocessed_statuses):
        reach = Reach.UNPROCESSED if status in retry.unprocessed_statuses else Reach.ANSWERED
        statuses.setdefault(verdict(Failure(reach, status=status)), []).append(status)
    yield from ((one_line(group).strip("[]"), text) for text, group in statuses.items())
    if traits.keyed and retry.max_retries:
        resent = Failure(Reach.ANSWERED, status=503), Failure(Reach.ANSWERED, status=409)
        yield "409 to a resend", verdict(*resent, since="the first copy is still running")
    for index, condition in enumerate(retry.when):
        reach = Reach.UNPROCESSED if condition.unprocessed else Reach.ANSWERED
        status = min(condition.statuses or [0])
        floor = condition.wait if isinstance(condition.wait, int | float) else 0
        yield f"when[{index}]", verdict(Failure(reach, status=status, floor=floor))
    if retry.unless:
        yield "unless", "never retried, whatever is said above"


def _verdict(policy: Policy, traits: Traits, *failures: Failure, since: str = "") -> str:
    """Words what is decided after the last of these failures of one request."""
    ledger = Ledger(traits, policy.retry.max_retries)
    for failure in failures:
        ledger.record(failure)
        decision = _ask(policy, ledger, failure)
    if decision is Stop.NOT_REPEATABLE and traits.repeatable:
        return "not retried: a conditional write could fail on its own first copy"
    if isinstance(decision, Stop):
        return f"not retried: {_NOT_RETRIED.get(decision, decision)}"
    if not ledger.retries:
        return "held until the upstream accepts connections, using up no retry"
    since = since if ledger.may_have_run else "nothing ran"
    return f"retried, since {since}" if since else "retried"


def _ask(policy: Policy, ledger: Ledger, failure: Failure) -> Stop | float:
    """As for a request that fails at once on an idle route, and draws the shortest backoff."""
    outlook = Outlook(policy.breaker.max_wait, inf, is_open=False) if policy.breaker else None
    facts = Circumstances(now=0, draw=0, time_left=policy.timeout.total or inf, outlook=outlook)
    return decide(policy, ledger, failure, None, facts)


def _why_repeatable(retry: Retry, traits: Traits, question: Question) -> str:
    method, brought_key = question.method, has_key(question.headers)
    if traits.idempotent:
        return f"yes: {method} is in idempotent_methods"
    if traits.keyed:
        source = "the route trusts its" if brought_key else "the proxy gives it an"
        return f"yes: {source} Idempotency-Key"
    if brought_key:
        return "no: its Idempotency-Key is ignored; set retry.idempotency_key: trust"
    return f"no: {method} is not in idempotent_methods, and it has no Idempotency-Key"
