"""What the caller gets when retrying stops, and the header that says why."""

import math
from typing import TYPE_CHECKING

from proxy.engine.message import Response, overridden
from proxy.engine.problems import problem, proxy_status
from proxy.policy.outcome import Fault, Reach, Stop

if TYPE_CHECKING:
    from proxy.engine.exchange import Exchange

GAVE_UP = {Stop.RETRIES, Stop.BUDGET, Stop.BREAKER, Stop.DEADLINE, Stop.CHAIN}

# For a request that was stopped at the gate: status, RFC 9209 error type, and detail.
TURNED_AWAY = {
    Stop.BREAKER: (503, "destination_unavailable", "The upstream is failing; its breaker is open."),
    Stop.OVERLOADED: (503, "connection_limit_reached", "Too many requests are waiting already."),
    Stop.RATE_LIMIT: (429, "http_request_denied", "The route's rate limit leaves no turn in time."),
    Stop.DEADLINE: (504, Fault.DEADLINE.label, Fault.DEADLINE.detail),
}
NO_USABLE_RESPONSE = (502, "proxy_internal_response", "No response came that could be passed on.")
UNKNOWN = " The request was sent, and may or may not have been carried out."


async def conclude(exchange: "Exchange", stop: Stop) -> Response:
    exchange.stop = stop
    exchange.ledger.unbook(exchange.attempts[-1].retry if exchange.attempts else 0)
    route = exchange.route
    if route.fallback and _may_fall_back(exchange, stop):
        response = await route.fallback.answer(exchange)
        if response is not None:
            exchange.fell_back = route.fallback.kind
            return annotate(exchange, response)
    response = _last_real_response(exchange) or _own_answer(exchange, stop)
    # A client that tried again would multiply our retries, or repeat what we would not.
    gave_up = stop in GAVE_UP or exchange.ledger.retries or exchange.outcome_unknown
    if gave_up and route.policy.retry.give_up_headers:
        response.fields = overridden(response.fields, route.policy.retry.give_up_headers)
    return annotate(exchange, response)


def annotate(exchange: "Exchange", response: Response) -> Response:
    """For a request that did not simply work at once."""
    ledger, route = exchange.ledger, exchange.route
    exchange.status = response.status
    exchange.outcome_unknown |= ledger.in_doubt and response.status >= 400
    unremarkable = exchange.stop is Stop.DISABLED and not route.policy.retry.max_retries
    if unremarkable and not (exchange.error or exchange.held or exchange.fell_back):
        return response  # a route without retries declines none
    if route.policy.proxy_status:
        field = proxy_status(
            error=exchange.error,
            retries=ledger.retries,
            hedges=exchange.hedges or None,
            held=round(exchange.held, 3) or None,
            stop=exchange.stop,
            fallback=exchange.fell_back,
            outcome="unknown" if exchange.outcome_unknown else None,
        )
        response.fields = [*response.fields, field]
    return response


def _may_fall_back(exchange: "Exchange", stop: Stop) -> bool:
    ledger = exchange.ledger
    if exchange.resuming or stop in (Stop.REFUSED, Stop.CALLER_LEFT):
        return False
    if stop is Stop.NOT_TRANSIENT and exchange.attempts[-1].response:
        return False  # `unless` asked for this response to go through
    return not ledger.write_may_have_run


def _last_real_response(exchange: "Exchange") -> Response | None:
    ledger, response = exchange.ledger, exchange.last_response
    if response is None or exchange.stop is Stop.REFUSED:
        return None
    last_sent = next(each for each in reversed(exchange.attempts) if each.sent)
    if ledger.in_doubt and response is not last_sent.response:
        return None
    unprocessed = last_sent.failure is not None and last_sent.failure.reach is Reach.UNPROCESSED
    if ledger.would_deny_a_write(response.status, unprocessed):
        exchange.outcome_unknown = True
        return None
    return response


def _own_answer(exchange: "Exchange", stop: Stop) -> Response:
    ledger = exchange.ledger
    # Our own 503 and 429 would tell the caller that nothing ran.
    exchange.outcome_unknown |= ledger.write_may_have_run
    status, exchange.error, detail = _cause(exchange, stop)
    if exchange.outcome_unknown:
        return problem(status, detail + UNKNOWN, stop=stop, outcome="unknown")
    response = problem(status, detail, stop=stop)
    if status in (429, 503):
        pacer = exchange.route.gate.pacer
        wait = pacer.retry_after() if pacer and status == 429 else 1
        response.fields.append((b"Retry-After", b"%d" % max(1, math.ceil(wait))))
    return response


def _cause(exchange: "Exchange", stop: Stop) -> tuple[int, str, str]:
    failures = [each.failure for each in exchange.attempts if each.failure]
    if exchange.outcome_unknown and stop is not Stop.REFUSED:
        lost = (each.fault for each in reversed(failures) if each.reach is Reach.UNKNOWN)
        fault = next((each for each in lost if each and each.status in (502, 504)), None)
    elif stop in TURNED_AWAY and (exchange.turned_away or stop is Stop.BREAKER):
        return TURNED_AWAY[stop]
    elif stop is Stop.REFUSED and exchange.request.body and exchange.request.body.malformed:
        fault = Fault.BAD_BODY
    else:
        fault = failures[-1].fault if failures else None
    return (fault.status, fault.label, fault.detail) if fault else NO_USABLE_RESPONSE
