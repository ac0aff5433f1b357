"""What `explain` says. Verdicts and waits come from `proxy.policy`, as they do when serving."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace

from multidict import CIMultiDict

from proxy.cli.forecast import Row, forecast, protections
from proxy.config import keys
from proxy.config.display import as_data, one_line
from proxy.policy.classify import classify_fault, knows_unprocessed
from proxy.policy.durations import format_duration, parse_duration
from proxy.policy.outcome import Failure, Fault, Reach
from proxy.policy.retry import Ledger, Traits, has_key, lacks_key
from proxy.policy.routing import Router, leaves_base, match_path, strip_prefix
from proxy.policy.settings import Policy, Retry, Route, Settings, Upstream, UpstreamFallback

Section = tuple[str, list[Row]]


@dataclass(frozen=True)
class Question:
    method: str
    target: str
    headers: CIMultiDict[str]


def explain(settings: Settings, question: Question) -> Iterator[Section]:
    path = match_path(question.target)
    request = ("request", f"{question.method} {path}")
    router = Router((route.match, route) for route in settings.routes)
    route = router.find(question.method, path, question.target, question.headers)
    if route is None:
        yield "Route", [request, ("answer", "404: no route matches, and no top-level upstream")]
        return
    upstreams = {upstream.name: upstream for upstream in settings.upstreams}
    upstream = upstreams[route.upstream]
    reached = [upstream]
    if isinstance(route.policy.fallback, UpstreamFallback):
        reached.append(upstreams[route.policy.fallback.upstream])
    target = question.target
    sent = strip_prefix(target, route.match.prefix or "") if route.strip_prefix else target
    yield "Route", [request, *_route_rows(route, upstream, sent)]
    yield "Policy", list(_policy_rows(route.policy))
    if refusal := _refusal(route, reached, question, sent):
        yield "Refused", [("answer", refusal)]
        return
    policy, tightened = _tighten(route.policy, question.headers)
    if policy.deliver:
        yield "Delivery", list(forecast(policy, repeats=True))
    else:
        traits = _traits(policy.retry, question)
        yield "Retries", [*_verdicts(policy, traits, question), *tightened]
        repeats = traits.repeatable or knows_unprocessed(policy.retry)
        yield "Waits and load", list(forecast(policy, repeats))
    if rows := list(protections(policy, upstream, question.method, question.headers)):
        yield "Protection", rows


def _route_rows(route: Route, upstream: Upstream, sent: str | None) -> Iterator[Row]:
    yield "route", route.name + (" (passthrough)" if route.passthrough else "")
    match = as_data(keys.MATCH, route.match)
    yield "match", one_line(match) if match else "every request that no earlier route takes"
    yield "upstream", f"{upstream.name}: {', '.join(map(str, upstream.urls))}"
    if sent is not None:
        paths = dict.fromkeys(url.base_path + sent.partition("?")[0] for url in upstream.urls)
        yield "sent as", " or ".join(paths)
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


def _refusal(
    route: Route, reached: list[Upstream], question: Question, sent: str | None
) -> str | None:
    headers, retry = question.headers, route.policy.retry
    if not re.fullmatch("[0-9]{1,9}", headers.get("retry-proxy-retries", "0")):
        return "400: Retry-Proxy-Retries must be a whole number"
    if parse_duration(headers.get("retry-proxy-timeout", "0")) is None:
        return "400: Retry-Proxy-Timeout must be a duration with a unit"
    if question.method == "TRACE" and any(upstream.set_headers for upstream in reached):
        return "405: TRACE would echo set_headers"
    if sent is None:
        return "400: the target's dot segments make it unclear where its prefix ends"
    if leaves_base(sent) and any(url.base_path for each in reached for url in each.urls):
        return "400: the target's dot segments would leave the upstream's base path"
    if retry.idempotency_key == "require" and lacks_key(retry, question.method, headers):
        return "400: this route requires an Idempotency-Key"
    return None


def _tighten(policy: Policy, headers: CIMultiDict[str]) -> tuple[Policy, list[Row]]:
    """The policy as the caller's two headers leave it."""
    rows = []
    if asked := headers.get("retry-proxy-retries"):
        retries = min(int(asked), policy.retry.max_retries)
        policy = replace(policy, retry=replace(policy.retry, max_retries=retries))
        rows.append(("Retry-Proxy-Retries", f"max_retries is {retries} for this request"))
    if seconds := parse_duration(headers.get("retry-proxy-timeout", "")):
        total = min(seconds, policy.timeout.total or seconds)
        policy = replace(policy, timeout=replace(policy.timeout, total=total))
        limit = format_duration(total)
        rows.append(("Retry-Proxy-Timeout", f"timeout.total is {limit} for this request"))
    return policy, rows


def _traits(retry: Retry, question: Question) -> Traits:
    traits = Traits.of(retry, question.method, question.headers)
    if retry.idempotency_key == "generate" and lacks_key(retry, question.method, question.headers):
        traits.keyed = True
    return traits


def _verdicts(policy: Policy, traits: Traits, question: Question) -> Iterator[Row]:
    retry = policy.retry
    yield "repeatable", _why_repeatable(retry, traits, question)

    def verdict(failure: Failure) -> str:
        ledger = Ledger(traits, retry.max_retries)
        ledger.record(failure)
        if failure.final:
            return "not retried: it is not in retry.errors"
        if failure.unreachable and policy.breaker and policy.breaker.max_wait:
            return "held until the upstream accepts connections, using up no retry"
        if not retry.max_retries:
            return "not retried: no retries are allowed"
        if ledger.may_resend(failure):
            return "retried" if ledger.may_have_run else "retried, since nothing ran"
        if traits.repeatable:
            return "not retried: a conditional write could fail on its own first copy"
        return "not retried: the request may have run"

    yield "no connection", verdict(classify_fault(retry, Fault.REFUSED, sent=False))
    yield "reset", verdict(classify_fault(retry, Fault.RESET, sent=True))
    if policy.timeout.attempt:
        yield "timeout", verdict(classify_fault(retry, Fault.TIMEOUT, sent=True))
    statuses: dict[str, list[int]] = {}
    for status in sorted(retry.statuses | retry.unprocessed_statuses):
        reach = Reach.UNPROCESSED if status in retry.unprocessed_statuses else Reach.ANSWERED
        statuses.setdefault(verdict(Failure(reach, status=status)), []).append(status)
    yield from ((one_line(group).strip("[]"), text) for text, group in statuses.items())
    if traits.keyed and retry.max_retries:
        yield "409 to a resend", "retried, since the first copy is still running"
    for index, condition in enumerate(retry.when):
        reach = Reach.UNPROCESSED if condition.unprocessed else Reach.ANSWERED
        status = min(condition.statuses or [0])
        yield f"when[{index}]", verdict(Failure(reach, status=status))
    if retry.unless:
        yield "unless", "never retried, whatever is said above"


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
