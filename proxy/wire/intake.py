"""From aiohttp's parsed head to a request for the engine, and the route that takes it."""

from collections.abc import Callable, Iterable, Sequence
from ipaddress import ip_address
from urllib.parse import urlsplit

from aiohttp.http import RawRequestMessage
from multidict import CIMultiDict

from proxy.engine.exchange import Exchange
from proxy.engine.local import LocalAnswer, Refusal
from proxy.engine.message import Request, decode, encode, lookup_table, overridden
from proxy.engine.route import Route
from proxy.policy.admission import Refused, Screen, asked_retries, asked_timeout
from proxy.policy.routing import Router
from proxy.policy.settings import Field, Settings, Url
from proxy.policy.targets import match_path
from proxy.wire import fields as rules

HEAD_TIMEOUT = 60.0
LONGEST_LENGTH = 18  # digits; aiohttp takes a length of 2**64 - 1 to mean that there is no body

_NOTABLE = rules.HOP_BY_HOP | rules.FRAMING | {b"retry-proxy-retries", b"retry-proxy-timeout"}


class NotableNames(dict[bytes, bytes]):
    """A header's name in lower case if it needs a closer look, and otherwise nothing."""

    def __missing__(self, name: bytes) -> bytes:
        lower = name.lower()
        notable = lower in _NOTABLE or rules.is_forwarding(lower)
        if len(self) >= 1024:
            self.clear()
        if len(name) <= 64:
            self[name] = lower if notable else b""
        return lower if notable else b""


_notable = NotableNames()


class Destination:
    """`open` forwards the request, unless the route has something else take it."""

    __slots__ = ("open", "route", "screen")

    def __init__(
        self, route: Route, open: Callable[[Route, Request], LocalAnswer] | None = None
    ) -> None:
        self.route = route
        self.open: Callable[[Route, Request], Exchange | LocalAnswer] = open or Exchange
        self.screen: Screen | None = None


class Intake:
    def __init__(self, settings: Settings, destinations: Sequence[Destination]) -> None:
        self.settings = settings
        self._destinations = destinations
        self._router = self._router_for(destinations)
        self._routers_by_upstream: dict[str, Router[Destination]] = {}
        self._trusted: dict[str | None, bool] = {}
        idle = (route.policy.timeout.idle or HEAD_TIMEOUT for route in settings.routes)
        self.head_timeout = min([HEAD_TIMEOUT, *idle])
        self.names_itself = all(route.policy.proxy_status for route in settings.routes)
        upstreams = {upstream.name: upstream for upstream in settings.upstreams}
        for each in destinations:
            screen = Screen(each.route.settings, upstreams)
            each.screen = screen if screen.needed else None

    def read(self, message: RawRequestMessage, peer: str | None) -> tuple[Request, Destination]:
        """Raises `Refused`."""
        method, target, headers = message.method, message.path, message.headers
        fields: list[Field] = []
        request = Request(method, target, "", fields, headers)
        request.peer, request.host = peer, headers.get("Host")
        nominated = b""
        for field in message.raw_headers:
            name = _notable[field[0]]
            if not name or (name == b"content-length" and len(field[1]) <= LONGEST_LENGTH):
                fields.append(field)
            elif name != b"connection":
                self._on_notable(request, name, field, message)
            elif field[1].lower() not in (b"keep-alive", b"close"):
                nominated += b"," + field[1]
        if nominated:
            request.fields = rules.without_nominated(fields, nominated)
            if len(request.fields) < len(fields):  # a key that is not passed on protects nothing
                request.headers = lookup_table(request.fields)
            if request.upgrade:
                request.fields.append((b"Connection", b"Upgrade"))
        if target[0] == "/":
            request.path = path = match_path(target)
            destination = self._router.find(method, path, target, headers)
        else:
            destination = self._find_by_other_form(request)
        if destination is None:
            raise Refused(404, "No route matches this request.", "destination_not_found")
        return request, destination

    def open(self, request: Request, destination: Destination) -> Exchange | LocalAnswer:
        if (screen := destination.screen) is not None:
            try:
                request.target = screen.admit(request.method, request.target, request.headers)
            except Refused as refused:
                return Refusal(destination.route, request, refused)
            request.mount = (screen.prefix or "").rstrip("/")
        return destination.open(destination.route, request)

    def _on_notable(
        self, request: Request, name: bytes, field: Field, message: RawRequestMessage
    ) -> None:
        value = field[1]
        if name == b"upgrade" and message.upgrade and message.version == (1, 1):
            offers = [each for each in rules.tokens(value) if each.lower() != b"h2c"]
            if offers:
                request.upgrade = True
                unchanged = len(offers) == len(rules.tokens(value))
                request.fields.append(field if unchanged else (field[0], b", ".join(offers)))
        elif name in rules.FRAMING:
            if not (message.chunked and value):
                raise Refused(400, "The request's Content-Length or Transfer-Encoding is unusable.")
            request.fields.append(field)
        elif name == b"retry-proxy-retries":
            request.max_retries = asked_retries(decode(value))
        elif name == b"retry-proxy-timeout":
            request.timeout = asked_timeout(decode(value))
        elif rules.is_forwarding(name) and self._trusts(request.peer):
            request.forwarded = True
            request.fields.append(field)

    def _trusts(self, peer: str | None) -> bool:
        """A caller on a Unix socket has no address, and is as near as one on loopback."""
        if peer not in self._trusted:
            if len(self._trusted) >= 1024:
                self._trusted.clear()
            address = ip_address(peer or "127.0.0.1")
            self._trusted[peer] = any(address in each for each in self.settings.trusted_proxies)
        return self._trusted[peer]

    def _find_by_other_form(self, request: Request) -> Destination | None:
        if request.method == "CONNECT":
            raise Refused(405, "CONNECT is not supported: point the client at the proxy's URL.")
        if request.target == "*":
            request.path = "/"
            return self._router.find(request.method, "/", "/", request.headers)
        return self._find_by_url(request)

    def _find_by_url(self, request: Request) -> Destination | None:
        """An absolute-form target only ever goes to the place that it names."""
        try:
            url = urlsplit(request.target)
            port = url.port
        except ValueError:
            raise Refused(400, "The target is not a valid URL.") from None
        if url.scheme not in ("http", "https"):
            raise Refused(400, "The target's scheme is neither http nor https.")
        rest = request.target[len(f"{url.scheme}://{url.netloc}") :]
        target = rest if rest.startswith("/") else "/" + rest
        request.host = url.netloc.rpartition("@")[2]
        request.fields = overridden(request.fields, [(b"Host", encode(request.host))])
        request.headers = headers = CIMultiDict(request.headers)
        headers["Host"] = request.host

        def find(router: Router[Destination], target: str) -> Destination | None:
            request.target, request.path = target, match_path(target)
            return router.find(request.method, request.path, target, headers)

        if found := find(self._router_among(None), target):
            return found
        for upstream in self.settings.upstreams:
            for own in upstream.urls:
                if (inner := _within(own, url.hostname, port, target)) is not None:
                    found = find(self._router_among(upstream.name), inner)
                    if request.path == "/":  # the whole path tells whose slash that is
                        request.path = match_path(target)
                    return found
        detail = "This is not a forward proxy: the URL names no upstream and no route's host."
        raise Refused(403, detail, "http_request_denied")

    def _router_among(self, upstream: str | None) -> Router[Destination]:
        """The routes to one upstream or, for None, the routes that name a host."""
        key = upstream or ""
        if key not in self._routers_by_upstream:
            self._routers_by_upstream[key] = self._router_for(
                each
                for each in self._destinations
                if (each.route.settings.upstream == key if key else each.route.settings.match.host)
            )
        return self._routers_by_upstream[key]

    @staticmethod
    def _router_for(destinations: Iterable[Destination]) -> Router[Destination]:
        return Router((each.route.settings.match, each) for each in destinations)


def _within(own: Url, host: str | None, port: int | None, target: str) -> str | None:
    """The target below an upstream's URL, if it lies there."""
    ports = (port,) if port else (80, 443)
    if host != own.address.host.lower() or own.address.port not in ports:
        return None
    rest = target.removeprefix(own.base_path)
    if not target.startswith(own.base_path) or rest[:1] not in ("", "/", "?"):
        return None
    return rest if rest.startswith("/") else "/" + rest
