"""Routes: what each inherits, what it is called, and the rules between its keys."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from proxy.config import keys
from proxy.config.builders import Values
from proxy.config.deduplicate import check_deduplicate, with_store_found
from proxy.config.idempotency import alters_key, fallback_relies_on_key
from proxy.config.inject import check_inject
from proxy.config.mistakes import suggest
from proxy.config.places import Place
from proxy.config.reachability import EarlierRoutes, Taker
from proxy.config.services import MountedService
from proxy.config.shapes import Patch, inherit
from proxy.policy.durations import format_duration
from proxy.policy.retry import passthrough_policy
from proxy.policy.settings import (
    ANY_VALUE,
    DEFAULT_NAME,
    NO_RETRY,
    Backoff,
    Match,
    Policy,
    Route,
    Upstream,
    UpstreamFallback,
)


@dataclass(frozen=True, slots=True)
class _Layer:
    """A policy as it is inherited: a route that switches `retry` on again gets its breaker back."""

    policy: Policy
    breaker_without_retry: bool = False
    wrote_schedule: bool = False  # max_retries, or a key of backoff
    wrote_stretch: bool = False

    def in_force(self, upstream: str) -> Policy:
        policy = self.policy
        if policy.retry is NO_RETRY:
            breaker = policy.breaker if self.breaker_without_retry else None
            policy = replace(policy, hedge=None, breaker=breaker and replace(breaker, max_wait=0))
        if isinstance(fallback := policy.fallback, UpstreamFallback) and upstream in fallback.names:
            others = tuple(name for name in fallback.names if name != upstream)
            policy = replace(policy, fallback=replace(fallback, names=others) if others else None)
        if not self._may_stretch(policy):
            policy = replace(policy, backoff=replace(policy.backoff, stretch=False))
        return policy

    def _may_stretch(self, policy: Policy) -> bool:
        if self.wrote_schedule and not self.wrote_stretch:
            return False  # a written schedule is followed to the letter
        return bool(policy.retry.max_retries and policy.breaker and policy.breaker.max_wait)


@dataclass(frozen=True, slots=True)
class _Scope:
    """What a list of routes shares: the policy's own, or a service's."""

    defaults: _Layer
    upstream: str = DEFAULT_NAME
    mount: Match = field(default_factory=Match)
    label: str = ""  # before each route's name


class RouteCompiler:
    def __init__(self, root: Place, upstreams: Mapping[str, Upstream | None]) -> None:
        self._root = root
        self._upstreams = upstreams
        self._earlier = EarlierRoutes()
        self._lines: dict[str, int] = {}  # by name

    def compile(self, services: list[MountedService], values: Values) -> tuple[Route, ...]:
        """Services come first, so that no wide route can take a request with their keys in it."""
        routes = [route for service in services for route in self._mounted(service)]
        changes, place = _written(values, "defaults"), self._root["defaults"]
        scope = _Scope(self._extend(_Layer(Policy()), changes, place))
        routes += self._routes(values.get("routes", []), scope, self._earlier)
        if DEFAULT_NAME in self._upstreams:
            routes.append(self._rest(scope, place))
        return tuple(routes)

    def _mounted(self, service: MountedService) -> list[Route]:
        layer, place = _Layer(Policy()), service.place
        for changes, written_at in service.defaults:
            layer = self._extend(layer, changes, written_at)
        if hidden_by := self._earlier.add(service.mount, Taker(place.key.line, is_service=True)):
            place.report(
                f"can never match, as the service on line {hidden_by.line} takes its requests "
                "first; give it another prefix or host"
            )
        scope = _Scope(layer, service.name, service.mount, f"{service.name}/")
        self._lines[scope.label + DEFAULT_NAME] = place.key.line
        return [*self._routes(service.routes, scope, EarlierRoutes()), self._rest(scope, place)]

    def _rest(self, scope: _Scope, place: Place) -> Route:
        policy = scope.defaults.in_force(scope.upstream)
        route = Route(scope.label + DEFAULT_NAME, scope.upstream, scope.mount, policy)
        self._check_key_arrives(route, place)
        return route

    def _routes(
        self, written: list[tuple[Values, Place]], scope: _Scope, earlier: EarlierRoutes
    ) -> Iterator[Route]:
        for values, place in written:
            # A misspelt key can widen a match, which would make sound routes look unreachable.
            match_is_sound = not (place["match"] if place["match"] else place).has_mistake
            route = self._route(values, place, scope)
            yield route
            self._check_key_arrives(route, place)
            hidden_by = earlier.add(route.match, Taker(place.key.line)) if match_is_sound else None
            if hidden_by:
                place.report(_why_unreachable(hidden_by))
            if "name" in values or (match_is_sound and not hidden_by):
                self._claim_name(route.name, scope, place)

    def _claim_name(self, name: str, scope: _Scope, place: Place) -> None:
        if name == scope.label + DEFAULT_NAME and scope.upstream in self._upstreams:
            place["name"].report("default names the requests that match no route; choose another")
        elif name in self._lines:
            line = self._lines[name]
            place["name"].report(f"the route on line {line} has this name; choose another")
        self._lines.setdefault(name, place.key.line)

    def _route(self, values: Values, place: Place, scope: _Scope) -> Route:
        match = values.get("match", Match())
        name = scope.label + (values.get("name") or derive_name(match))
        changes = {key: value for key, value in values.items() if key in keys.POLICY.keys}
        upstream = values.get("upstream", scope.upstream)
        if "upstream" in values:
            self._check_upstream(upstream, place["upstream"])
        elif self._upstreams and upstream not in self._upstreams and not place["upstream"]:
            fix = suggest("", self._upstreams)
            place.report(f"has no upstream, and there is no top-level one; add upstream and {fix}")
        if values.get("strip_prefix") and not match.prefix and not place["match"].has_mistake:
            place["strip_prefix"].report("has no prefix to strip; add match.prefix")
        if upstream in getattr(changes.get("fallback"), "names", ()):
            place["fallback"]["upstream"].report("is the route's own upstream; name another")
        if match.hosts and scope.mount.hosts:
            place["match"]["host"].report("is taken by the service's host; remove one of the two")
        if values.get("passthrough"):
            policy = _passthrough(scope.defaults, changes, place)
        else:
            policy = self._extend(scope.defaults, changes, place).in_force(upstream)
        match = replace(match, mount=scope.mount.mount, hosts=scope.mount.hosts or match.hosts)
        flags = {key: values[key] for key in ("strip_prefix", "passthrough") if key in values}
        return Route(name, upstream, match, policy, **flags)

    def _extend(self, layer: _Layer, changes: Values, place: Place) -> _Layer:
        if not changes:
            return layer
        policy: Policy = inherit(layer.policy, Patch(keys.POLICY, with_store_found(changes, place)))
        check_deduplicate(policy, changes, place)
        check_inject(policy, changes, place)
        if policy.retry is NO_RETRY and not place["retry"].has_mistake:
            if changes.get("hedge"):
                place["hedge"].report("a hedge is a retry, and retry is off; switch retry on")
            if changes.get("breaker") and changes["breaker"].changes.get("max_wait"):
                message = "callers are never held while retry is off; write 0, or switch retry on"
                place["breaker"]["max_wait"].report(message)
        if isinstance(fallback := changes.get("fallback"), UpstreamFallback):
            for name in fallback.names:
                self._check_upstream(name, place["fallback"]["upstream"])
        if "backoff" in changes:
            _check_backoff(policy.backoff, place["backoff"])
        if policy.deliver and "deliver" in changes:
            _check_backoff(policy.deliver.backoff, place["deliver"]["backoff"])
            if not self._root["deliveries"]["store"]:
                place["deliver"].report("needs a store; add deliveries: {store: deliveries.db}")
        inherits_both = layer.breaker_without_retry and "retry" not in changes
        wrote_breaker = "breaker" in changes and policy.retry is NO_RETRY
        retry, backoff = _written(changes, "retry"), _written(changes, "backoff")
        return _Layer(
            policy,
            breaker_without_retry=wrote_breaker or inherits_both,
            wrote_schedule=layer.wrote_schedule or "max_retries" in retry or bool(backoff),
            wrote_stretch=layer.wrote_stretch or "stretch" in backoff,
        )

    def _check_key_arrives(self, route: Route, place: Place) -> None:
        for role, upstream in self._trusted_with_key(route):
            if alters_key(upstream):
                place.report(
                    f"relies on Idempotency-Key, which the {role} {upstream.name} sets or removes, "
                    "so a write could run twice; take it out of set_headers and remove_headers"
                )

    def _trusted_with_key(self, route: Route) -> Iterator[tuple[str, Upstream]]:
        policy, own = route.policy, self._upstreams.get(route.upstream)
        if own and (policy.retry.idempotency_key != "ignore" or policy.deliver):
            yield "upstream", own
        for other in map(self._upstreams.get, policy.fallback_upstreams):
            if other and fallback_relies_on_key(route, other):
                yield "fallback upstream", other

    def _check_upstream(self, name: str, place: Place) -> None:
        if name in self._upstreams:
            return
        if "://" in name or name.startswith("unix:") or not self._upstreams:
            fix = "give the URL a name under upstreams, and write that name here"
        else:
            fix = suggest(name, self._upstreams)
        place.report(f"{place.quote(name)} is not the name of an upstream; {fix}")


def _why_unreachable(taker: Taker) -> str:
    if taker.is_service:
        return (
            f"can never match, as the service on line {taker.line} takes its requests; "
            "change that service's defaults, or a copy of its recipe"
        )
    return (
        f"can never match, as the route on line {taker.line} takes its requests first; "
        "move it above that one, or remove it"
    )


def _passthrough(defaults: _Layer, changes: Values, place: Place) -> Policy:
    kept = ("timeout", "proxy_status")
    for name, value in changes.items():
        if name not in kept and value is not None and value is not NO_RETRY:
            place[name].report("has no effect with passthrough: on; remove one of the two")
    return passthrough_policy(inherit(defaults.policy, Patch(keys.POLICY, changes)))


def _written(changes: Values, block: str) -> Values:
    patch = changes.get(block)
    return patch.changes if isinstance(patch, Patch) else {}


def _check_backoff(backoff: Backoff, place: Place) -> None:
    if place["base"] and not place.has_mistake and backoff.base > backoff.max:
        limit = format_duration(backoff.max)
        place["base"].report(f"is above max, which is {limit}, so it has no effect; raise max")


def derive_name(match: Match) -> str:
    """A name that depends on the match alone, so that it outlasts edits to other routes."""
    parts = [
        ",".join(sorted(match.methods or ())),
        ",".join(match.hosts),
        match.prefix,
        match.path and f"={match.path}",
        "~" + " ".join(match.regex.pattern.split()) if match.regex else None,
        *(f"header:{name}" for name, _ in sorted(match.headers)),
        *(f"query:{name}" for name, _ in sorted(match.query)),
    ]
    if any(value != ANY_VALUE for _, value in match.headers + match.query):
        from hashlib import sha256

        # The values may be secret, yet can be all that tells two routes apart.
        wanted = ascii((sorted(match.headers), sorted(match.query)))
        parts.append(sha256(wanted.encode()).hexdigest()[:8])
    return " ".join(filter(None, parts)) or "all"
