"""Everything that users send through a proxy, one thing at a time."""

from dataclasses import dataclass, field
from functools import partial

from bench.contenders import OURS
from bench.drivers import Chatter, Driver, H2load, Streams, Subscriber, Wrk, head
from bench.options import Options, route_prefix
from bench.origins import KIB, MIB, REPLICAS
from bench.streamer import BURST, chunk

ROUTES, SERVICES, KEYS = 1000, 10, 1000
FORWARDED = "X-Forwarded-For: 192.0.2.7", "X-Forwarded-Proto: https"
MANY_HEADERS = [f"X-Field-{number}: value-of-field-{number}" for number in range(44)]


@dataclass(frozen=True)
class Case:
    about: str
    driver: Driver
    unit: str = "request"
    origin: str = "plain"
    options: Options = field(default_factory=Options)
    callers_tls: bool = False
    traced: bool = False
    feature: bool = False  # the same traffic as `plain`, so the two show what a feature costs
    only: tuple[str, ...] = ()  # where the other proxies lack the feature


def gets(*headers: str, routes: int = ROUTES) -> list[bytes]:
    """A different target each time, and one for every route, so that no cache flatters."""
    targets = (f"{route_prefix(number % routes)}/items/{number:04}?x=1" for number in range(ROUTES))
    return [head("GET", target, *headers) for target in targets]


def gets_of_last_route() -> list[bytes]:
    prefix = route_prefix(ROUTES - 1)
    return [head("GET", f"{prefix}/items/{number:04}?x=1") for number in range(ROUTES)]


def gets_with_many_keys() -> list[bytes]:
    return [
        each.replace(b"Bearer abcd", b"Bearer %04d" % (n % KEYS)) for n, each in enumerate(gets())
    ]


def get(target: str, *headers: str) -> list[bytes]:
    return [head("GET", target, *headers)]


def upload(method: str, size: int) -> list[bytes]:
    return [head(method, "/upload", f"Content-Length: {size}") + b"u" * size]


def chunked_upload() -> list[bytes]:
    body = chunk(b"u" * 4 * KIB) * 16 + chunk(b"")
    return [head("POST", "/upload", "Transfer-Encoding: chunked") + body]


def over_http2(about: str, driver: Driver) -> Case:
    only = OURS, "envoy", "haproxy"
    return Case(about, driver, origin="http2", options=Options(http2=True), only=only)


def over_tcp(about: str, driver: Driver, unit: str = "request") -> Case:
    return Case(about, driver, unit, options=Options(tcp="tcp"), only=(OURS, "envoy", "haproxy"))


CASES = {
    "plain": Case("1 KiB answers, 64 connections", Wrk(gets)),
    "one-connection": Case("1 connection", Wrk(gets, 1)),
    "many-connections": Case("2,000 connections", Wrk(gets, 2000)),
    "new-connections": Case("A connection per request", Wrk(partial(gets, "Connection: close"))),
    "download-64k": Case("64 KiB answers", Wrk(partial(get, "/files/64k"))),
    "download-100m": Case(
        "100 MiB answers", Wrk(partial(get, "/files/100m"), 2, bytes_per_unit=MIB), "MiB"
    ),
    "upload-1k": Case("1 KiB POSTs", Wrk(partial(upload, "POST", KIB)), origin="streamer"),
    "upload-64k": Case("64 KiB POSTs", Wrk(partial(upload, "POST", 64 * KIB)), origin="streamer"),
    "upload-10m": Case(
        "10 MiB PUTs, which only we keep for a retry",
        Wrk(partial(upload, "PUT", 10 * MIB), 2, 10),
        "MiB",
        "streamer",
    ),
    "upload-100m": Case(
        "100 MiB PUTs", Wrk(partial(upload, "PUT", 100 * MIB), 1, 100), "MiB", "streamer"
    ),
    "upload-chunked": Case("64 KiB POSTs in 16 chunks", Wrk(chunked_upload), origin="streamer"),
    "headers": Case("50 headers each way", Wrk(partial(get, "/headers", *MANY_HEADERS))),
    "forwarded": Case("Behind another proxy", Wrk(partial(gets, *FORWARDED))),
    "tls": Case("A TLS upstream", Wrk(gets), origin="tls"),
    "tls-100m": Case(
        "The same, 100 MiB answers",
        Wrk(partial(get, "/files/100m"), 2, bytes_per_unit=MIB),
        "MiB",
        "tls",
    ),
    # Few connections, so that the first handshakes take little of the time.
    "tls-callers": Case("TLS towards 16 callers", Wrk(gets, 16, scheme="https"), callers_tls=True),
    "tls-handshakes": Case(
        "The same, with a connection per request",
        Wrk(partial(gets, "Connection: close"), 16, scheme="https"),
        callers_tls=True,
    ),
    "events": Case(
        "200 event streams, each offered 50 a second", Streams(Subscriber, 200), "event", "streamer"
    ),
    "event-bursts": Case(
        "1,000 events at once", Wrk(partial(get, "/burst"), 16, BURST), "event", "streamer"
    ),
    "websocket": Case("WebSocket echo, 64 bytes", Streams(Chatter, 64), "message", "streamer"),
    "grpc": over_http2("gRPC calls of 100 bytes, 8 connections of 16", H2load("/files/100", 100)),
    "grpc-download-1m": over_http2("1 MiB answers", H2load("/files/1m", 100, streams=2)),
    "grpc-upload-1m": over_http2("1 MiB requests", H2load("/files/100", MIB, streams=2)),
    "http2": over_http2("GETs over HTTP/2", H2load("/files/100", call=False)),
    "tcp": over_tcp("A TCP service, 1 KiB answers", Wrk(gets)),
    "tcp-100m": over_tcp(
        "The same, 100 MiB answers", Wrk(partial(get, "/files/100m"), 2, bytes_per_unit=MIB), "MiB"
    ),
    "tcp-connections": over_tcp(
        "The same, a connection per request", Wrk(partial(gets, "Connection: close"))
    ),
    "replicas": Case("3 replicas", Wrk(gets), options=Options(hosts=REPLICAS), feature=True),
    "services": Case(
        "10 services from the `openai` recipe; peers only strip a prefix",
        Wrk(partial(gets, routes=SERVICES)),
        options=Options(routes=SERVICES, services=True),
        feature=True,
        only=(OURS, "envoy", "nginx"),
    ),
    "key-rates": Case(
        "A rate for each of 1,000 keys, not reached",
        Wrk(gets_with_many_keys),
        options=Options(rate_per_key=True),
        feature=True,
        only=(OURS, "envoy", "haproxy", "nginx"),
    ),
    "routes": Case(
        "1,000 routes, all busy", Wrk(gets), options=Options(routes=ROUTES), feature=True
    ),
    "last-route": Case(
        "1,000 routes, the last busy",
        Wrk(gets_of_last_route),
        options=Options(routes=ROUTES),
        feature=True,
    ),
    "retries": Case(
        "25% of attempts fail; backoff from 1 ms",
        Wrk(gets, may_fail=0.002),
        origin="flaky",
        options=Options(backoff=0.001),
        feature=True,
    ),
    "hedging": Case(
        "Hedging on",
        Wrk(gets),
        options=Options(hedge_after=0.1),
        feature=True,
        only=(OURS, "envoy"),
    ),
    "logs": Case(
        "A log line per request", Wrk(gets), options=Options(access_log=True), feature=True
    ),
    "traces": Case(
        "Every request traced", Wrk(gets), traced=True, feature=True, only=(OURS, "envoy")
    ),
}
