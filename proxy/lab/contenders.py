"""What the simulator compares: routes for the real engine, from a policy file or built in."""

from dataclasses import dataclass, replace

from proxy.config import load_policy
from proxy.config.mistakes import suggest
from proxy.lab.presets import Preset
from proxy.policy import settings
from proxy.policy.durations import format_duration
from proxy.policy.settings import DEFAULT_NAME, Address, Policy, Route, Settings, Timeout, Url

UNLIMITED = 1 << 40
NOWHERE = Url(Address("upstream", 80))  # a name for the model; nothing connects to it


class CannotSimulate(Exception):
    """Its text is one line for the user."""


@dataclass(frozen=True)
class Contender:
    name: str
    settings: Settings
    route: Route
    note: str = ""
    sees_retry_after: bool = True


def _built_in(name: str, policy: Policy, note: str = "", limited: bool = True) -> Contender:
    route = Route(DEFAULT_NAME, policy=policy)
    upstream, limits = settings.Upstream(DEFAULT_NAME, (NOWHERE,)), settings.Limits()
    if not limited:
        upstream = replace(upstream, max_connections=UNLIMITED)
        limits = replace(limits, waiting=UNLIMITED)
    return Contender(name, Settings((upstream,), (route,), limits=limits), route, note)


def baselines(preset: Preset) -> list[Contender]:
    """With everything switched off, the engine passes a request on as if it were not there."""
    bare = Policy(retry=settings.NO_RETRY, budget=None, breaker=None)
    eager = replace(
        bare,
        retry=settings.Retry(),
        backoff=settings.Backoff(base=0),
        timeout=Timeout(attempt=preset.attempt_timeout),
    )
    note = f"up to {eager.retry.max_retries}, with no wait, budget or breaker"
    if preset.attempt_timeout:
        note += f"; an attempt gets {format_duration(preset.attempt_timeout)}"
    return [
        _built_in("no proxy", bare, limited=False),
        replace(_built_in("immediate retries", eager, note, limited=False), sees_retry_after=False),
    ]


def default_policy(attempt_timeout: float | None = None) -> Contender:
    return _built_in("defaults", Policy(timeout=Timeout(attempt=attempt_timeout)))


def defaults(preset: Preset) -> list[Contender]:
    """The default policy, and beside it the one key that this fault calls for, if any."""
    found = [default_policy()]
    if preset.attempt_timeout:
        note = f"the defaults, and timeout.attempt: {format_duration(preset.attempt_timeout)}"
        policy = Policy(timeout=Timeout(attempt=preset.attempt_timeout))
        found.append(_built_in("with timeout", policy, note))
    if preset.excess == "throttle":
        policy = Policy(rate_limit=settings.RateLimit())
        found.append(_built_in("with rate_limit", policy, "the defaults, and rate_limit: adaptive"))
    return found


def from_file(path: str, name: str, route_name: str | None) -> Contender:
    """Without `route_name`, the route that takes the rest. Raises `PolicyError` too."""
    loaded = load_policy(path, assumed_upstream=str(NOWHERE))
    routes = {route.name: route for route in loaded.routes}
    if route_name is not None and route_name not in routes:
        raise CannotSimulate(f"{path}: has no route {route_name}; {suggest(route_name, routes)}")
    route = loaded.routes[-1] if route_name is None else routes[route_name]
    if route.policy.deliver is not None:
        raise CannotSimulate(
            f"{path}: route {route.name} delivers in the background, so its callers never wait; "
            "choose another with --route"
        )
    note = f"route {route.name}" if len(routes) > 1 else ""
    if note and route_name is None:
        note += "; --route chooses another"
    if route.policy.inject is not None:
        route = replace(route, policy=replace(route.policy, inject=None))
        note += "; " * bool(note) + "inject is left out, as the scenario has the fault"
    return Contender(name, loaded, route, note)


def methods_for(preset: Preset, contenders: list[Contender]) -> tuple[str, ...]:
    """The scenario's own methods, unless the routes would never see them."""
    matched = [each.route.match.methods for each in contenders if each.route.match.methods]
    if not matched:
        return preset.methods
    common = frozenset.intersection(*matched)
    usable = tuple(method for method in preset.methods if method in common)
    return usable or tuple(sorted(common)) or preset.methods
