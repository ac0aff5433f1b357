"""From a caller's request to the route that takes it."""

import asyncio
import re
from collections.abc import Callable, Iterable, Sequence
from ipaddress import ip_address
from urllib.parse import urlsplit

from proxy.engine.exchange import Exchange
from proxy.engine.local import LocalAnswer, Refusal
from proxy.engine.route import Route
from proxy.message import forwarded
from proxy.message.grpc import call_in
from proxy.message.headers import Headers, encode
from proxy.message.heads import Request
from proxy.message.login import LOGIN_NAME
from proxy.policy.admission import (
    STANDARD_METHODS,
    Refused,
    Screen,
    admit_other_method,
    asked_retries,
    asked_timeout,
)
from proxy.policy.grpc import HEALTH_SERVICE
from proxy.policy.routing import Router
from proxy.policy.settings import Settings
from proxy.policy.targets import match_path
from proxy.policy.url_routing import UrlRouter

HEAD_TIMEOUT = 60.0

Opener = Callable[[Route, Request], Exchange | LocalAnswer]

# One search of a head, in lower case, finds all the fields that change how it is forwarded.
_NAMES_TO_HEED = re.compile(
    rb"\r\n(%b|retry-proxy-(?:retries|timeout)|%b):" % (forwarded.NAME, LOGIN_NAME)
).findall


class Destination:
    """`open` forwards the request, unless the route has something else take it."""

    __slots__ = ("open", "route", "screen")

    def __init__(self, route: Route, open: Opener | None = None) -> None:
        self.route = route
        self.open: Opener = open or Exchange
        self.screen: Screen | None = None


class RouteTable:
    def __init__(self, settings: Settings, destinations: Sequence[Destination]) -> None:
        self.settings = settings
        self._clock = asyncio.get_running_loop().time
        routes = [(each.route.settings, each) for each in destinations]
        self._router = Router((route.match, each) for route, each in routes)
        self._url_router = UrlRouter(routes, settings.upstreams)
        self._trusted: dict[str | None, bool] = {}
        idle = (route.policy.timeout.idle or HEAD_TIMEOUT for route in settings.routes)
        self.head_timeout = min([HEAD_TIMEOUT, *idle])
        self.names_itself = all(route.policy.proxy_status for route in settings.routes)
        upstreams = {upstream.name: upstream for upstream in settings.upstreams}
        for each in destinations:
            screen = Screen(each.route.settings, upstreams)
            each.screen = screen if screen.needed else None

    def find(self, request: Request, sent: bytes) -> Destination:
        """`sent` holds the fields as they came, since a route may match any. Raises `Refused`."""
        target, headers = request.target, request.headers
        if request.method not in STANDARD_METHODS:
            admit_other_method(request.method)
        if sent != headers.packed:
            headers = Headers(sent)
        lower = sent.lower()
        if request.method == "POST" and lower.find(b"/grpc") > 0:  # which is quicker than asking
            request.call = call_in(lower, headers, self._clock())
        request.may_log_in = False
        if names := _NAMES_TO_HEED(lower):
            self._heed(request, dict.fromkeys(names))
        if target[0] == "/":
            request.path = path = match_path(target)
            destination = self._router.find(request.method, path, target, headers)
        else:
            destination = self._find_by_other_form(request, headers)
        if destination is None:
            raise Refused(404, "No route matches this request.", "destination_not_found")
        return destination

    def open(self, request: Request, destination: Destination) -> Exchange | LocalAnswer:
        if (screen := destination.screen) is not None:
            try:
                request.target = screen.admit(request.method, request.target, request.headers)
            except Refused as refused:
                return Refusal(destination.route, request, refused)
            if request.mount is None:
                request.mount = screen.prefix
        if request.call is not None and request.target.startswith(HEALTH_SERVICE):
            return Exchange(destination.route.passed_through(), request)
        return destination.open(destination.route, request)

    def _heed(self, request: Request, names: Iterable[bytes]) -> None:
        unwanted = []
        for name in names:
            if name == b"authorization":
                request.may_log_in = True
            elif name.startswith(b"retry-proxy-"):
                unwanted.append(name)
                _tighten(request, name.decode())
            elif self._trusts(request.peer):
                request.forwarded = True
            else:
                unwanted.append(name)
        if unwanted:
            request.headers = request.headers.without(unwanted)

    def _trusts(self, peer: str | None) -> bool:
        """A caller on a Unix socket has no address, and is as near as one on loopback."""
        if peer not in self._trusted:
            if len(self._trusted) >= 1024:
                self._trusted.clear()
            address = ip_address(peer or "127.0.0.1")
            self._trusted[peer] = any(address in each for each in self.settings.trusted_proxies)
        return self._trusted[peer]

    def _find_by_other_form(self, request: Request, sent: Headers) -> Destination | None:
        if request.target == "*" and request.method == "OPTIONS":
            request.path = "/"
            return self._router.find(request.method, "/", "/", sent)
        return self._find_by_url(request, sent)

    def _find_by_url(self, request: Request, sent: Headers) -> Destination | None:
        try:
            url = urlsplit(request.target)
            port = url.port
        except ValueError:
            raise Refused(400, "The target is not a valid URL.") from None
        if url.scheme not in ("http", "https") or not url.hostname:
            raise Refused(400, "The target is neither a path nor an http or https URL.")
        rest = request.target[len(f"{url.scheme}://{url.netloc}") :]
        target = rest if rest.startswith("/") else "/" + rest
        request.host = url.netloc.rpartition("@")[2]
        host = [(b"Host", encode(request.host))]
        request.headers, headers = request.headers.overridden(host), sent.overridden(host)

        by_url, method = self._url_router, request.method
        if way := by_url.find(method, url.hostname, port, target, headers):
            request.target, request.path, request.mount = way.target, way.path, way.base_path
            return way.value
        if by_url.names_an_upstream(url.hostname, port, target):
            return None
        detail = "This is not a forward proxy: the URL names no upstream and no route's host."
        raise Refused(403, detail, "http_request_denied")


def _tighten(request: Request, name: str) -> None:
    for value in request.headers.all(name):
        if name == "retry-proxy-retries":
            request.max_retries = asked_retries(value)
        else:
            request.timeout = asked_timeout(value)
