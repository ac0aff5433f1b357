"""A policy file after loading: plain, immutable, comparable values, with every default.

Times are seconds and sizes are bytes. `None` means that a thing is off. Methods are upper case.
Header names that are looked up are lower case; those that are sent keep the case they were given.
"""

from dataclasses import dataclass, field
from ipaddress import IPv4Network, IPv6Network, ip_address, ip_network
from typing import Literal

from proxy.policy.durations import format_duration
from proxy.policy.regexes import Regex

KIB = 1024
MIB = 1024 * KIB
GIB = 1024 * MIB

ANY_VALUE = "*"
DEFAULT_NAME = "default"  # of the top-level upstream, and of the route that takes the rest
# What `deliveries.endpoints` and its `notify` have in place of a route's name.
ENDPOINTS_ROUTE, NOTIFY_ROUTE = "endpoints", "notify"

Network = IPv4Network | IPv6Network
Field = tuple[bytes, bytes]
Pairs = tuple[tuple[str, str], ...]
Jitter = Literal["full", "equal", "decorrelated", "additive", "none"]
TcpScheme = Literal["postgresql", "redis", "rediss", "tcp"]
ErrorKind = Literal["connect", "reset", "timeout"]


@dataclass(frozen=True, slots=True)
class Address:
    """A TCP host and port, or a Unix socket. An IPv6 host has no brackets."""

    host: str = ""
    port: int = 0
    socket_path: str | None = None

    @property
    def is_local(self) -> bool:
        try:
            address = ip_address(self.host.removeprefix("::ffff:"))
        except ValueError:
            return bool(self.socket_path) or f".{self.host}".rstrip(".").endswith(".localhost")
        return address.is_loopback or address.is_unspecified

    def __str__(self) -> str:
        if self.socket_path:
            return f"unix:{self.socket_path}"
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


@dataclass(frozen=True, slots=True)
class Proxy:
    """A forward proxy that speaks plain HTTP."""

    address: Address
    login: bytes | None = field(default=None, repr=False)  # user:password

    def __str__(self) -> str:
        return f"http://{self.address}"


@dataclass(frozen=True, slots=True)
class Url:
    address: Address
    secure: bool = False
    path: str = ""  # as written, but empty for a lone slash
    query: str = field(default="", repr=False)  # without its ?, and often a credential
    proxy: Proxy | None = None
    proxy_reason: str = field(default="", compare=False)  # what decided for or against one

    @property
    def base_path(self) -> str:
        """What goes before a target."""
        return self.path.rstrip("/")

    @property
    def authority(self) -> str:
        """The upstream's own name, as a Host header spells it."""
        if self.address.socket_path:
            return "localhost"
        return str(self.address).removesuffix(":443" if self.secure else ":80")

    @property
    def nearby(self) -> bool:
        if self.secure:
            return False
        try:
            return ip_address(self.address.host).is_private
        except ValueError:
            return "." not in self.address.host

    def __str__(self) -> str:
        if self.address.socket_path:
            return str(self.address)
        return f"{'https' if self.secure else 'http'}://{self.authority}{self.path}"


@dataclass(frozen=True, slots=True)
class Tls:
    ca_file: str | None = None
    cert_file: str | None = None
    key_file: str | None = None
    server_name: str | None = None


@dataclass(frozen=True, slots=True)
class ListenTls:
    cert_file: str
    key_file: str | None = None
    client_ca_file: str | None = None


@dataclass(frozen=True, slots=True)
class HealthCheck:
    path: str  # a request target, which goes behind the URL's path like any other
    every: float = 5


@dataclass(frozen=True, slots=True)
class Upstream:
    name: str
    urls: tuple[Url, ...]
    host_header: str = "auto"  # auto, preserve, rewrite or a literal name
    forwarded_headers: bool | None = None  # None is auto
    set_headers: tuple[Field, ...] = field(default=(), repr=False)
    remove_headers: frozenset[str] = frozenset()
    rewrite_urls: bool = False
    tls: Tls = Tls()
    max_connections: int = 4096
    pool_idle: float | None = 30
    max_connection_age: float | None = 300
    health_check: HealthCheck | None = None
    protocol: Literal["auto", "http1", "http2"] = "auto"
    shared: bool | None = None  # None is auto

    @property
    def is_shared(self) -> bool:
        """Whether other proxies mean the same server by its URLs."""
        if self.shared is None:
            return not any(url.address.is_local for url in self.urls)
        return self.shared

    def uses_http2(self, is_call: bool) -> bool:
        return self.protocol == "http2" or (is_call and self.protocol == "auto")

    @property
    def adds_secrets(self) -> bool:
        """To a request's head. A user in a URL has become one of `set_headers` by now."""
        return bool(self.set_headers) or any(url.query for url in self.urls)


@dataclass(frozen=True, slots=True)
class HeaderWait:
    """A wait that the response states in a header of its own."""

    header: str
    format: Literal["seconds", "milliseconds", "epoch", "date", "duration"] = "seconds"


@dataclass(frozen=True, slots=True)
class Condition:
    """One entry of `when` or `unless`. All given parts must hold."""

    statuses: frozenset[int] | None = None
    headers: Pairs = ()
    body: Regex | None = None
    wait: float | HeaderWait | None = None
    unprocessed: bool = False  # such a response means that nothing ran


@dataclass(frozen=True, slots=True)
class Retry:
    max_retries: int = 5
    statuses: frozenset[int] = frozenset({408, 429, 502, 503, 504})
    grpc_statuses: frozenset[str] = frozenset({"UNAVAILABLE"})
    errors: frozenset[ErrorKind] = frozenset({"connect", "reset", "timeout"})
    idempotent_methods: frozenset[str] = frozenset(
        {"GET", "HEAD", "OPTIONS", "TRACE", "QUERY", "PUT", "DELETE"}
    )
    idempotency_key: Literal["ignore", "trust", "require", "generate"] = "ignore"
    unprocessed_statuses: frozenset[int] = frozenset()
    max_retry_after: float = 30
    when: tuple[Condition, ...] = ()
    unless: tuple[Condition, ...] = ()
    give_up_headers: tuple[Field, ...] = ()


# `retry: off`. Failures are still recognised, for the breaker, the fallback and the log.
NO_RETRY = Retry(max_retries=0)


@dataclass(frozen=True, slots=True)
class Backoff:
    base: float = 0.1
    factor: float = 2
    max: float = 30
    jitter: Jitter = "full"
    stretch: bool = True  # as resolved for the route; a delivery's backoff makes no use of it


@dataclass(frozen=True, slots=True)
class Timeout:
    connect: float | None = 2
    attempt: float | None = None
    total: float | None = None
    idle: float | None = 900


@dataclass(frozen=True, slots=True)
class Budget:
    ratio: float = 0.2
    min_per_second: float = 2
    burst: int = 100


@dataclass(frozen=True, slots=True)
class Breaker:
    failures: int = 10
    max_wait: float = 10


@dataclass(frozen=True, slots=True)
class Bulkhead:
    max_in_flight: int = 100
    max_waiting: int = 1000


@dataclass(frozen=True, slots=True)
class Hedge:
    after: float | None = None  # a fixed time; without one, `percentile` applies
    percentile: float = 95


@dataclass(frozen=True, slots=True)
class RateLimit:
    per_second: float | None = None  # None is adaptive
    per: str | None = None  # route, credential or a header's name

    @property
    def scope(self) -> str:
        return self.per or ("route" if self.per_second else "credential")


@dataclass(frozen=True, slots=True, kw_only=True)
class Fallback:
    after: int | None = None  # failed attempts; without it, once retrying stops
    when: tuple[Condition, ...] = ()


@dataclass(frozen=True, slots=True)
class StaleFallback(Fallback):
    max_age: float


@dataclass(frozen=True, slots=True)
class UpstreamFallback(Fallback):
    names: tuple[str, ...]
    send_credentials: bool | None = None  # None is auto


@dataclass(frozen=True, slots=True)
class FixedFallback(Fallback):
    status: int = 200
    headers: tuple[Field, ...] = ()
    body: bytes = b""


@dataclass(frozen=True, slots=True)
class Deliver:
    lifetime: float = 86400  # the key `for`
    backoff: Backoff = Backoff(base=1, max=3600)
    concurrency: int = 16
    sign_with: tuple[bytes, ...] = field(default=(), repr=False)  # the decoded signing keys
    give_up_on: frozenset[int] = frozenset({410})


@dataclass(frozen=True, slots=True)
class Deduplicate:
    store: str = field(default="", repr=False)  # a path, or a URL with its password
    keep: float = 86400
    require: bool = False


@dataclass(frozen=True, slots=True)
class Inject:
    """Faults to rehearse with."""

    status: int | None = None
    headers: tuple[Field, ...] = field(default=(), repr=False)
    error: Literal["refused", "reset", "timeout", "cut"] | None = None
    delay: float = 0
    share: float = 1
    length: float | None = None  # the key `for`
    every: float | None = None

    def strikes(self, age: float, draw: float) -> bool:
        """`age` counts from when it was switched on."""
        age = age % self.every if self.every else age
        return draw < self.share and (self.length is None or age < self.length)

    def __str__(self) -> str:
        errors = {"refused": "refused connections", "cut": "cut answers", None: self.status}
        fault = errors.get(self.error, f"{self.error}s")
        delay = self.delay and f"a delay of {format_duration(self.delay)}"
        extents = [f"{100 * self.share:g}% of attempts"] * (self.share < 1)
        if self.length and self.every:
            extents.append(f"{format_duration(self.length)} in every {format_duration(self.every)}")
        elif self.length:
            extents.append(f"the first {format_duration(self.length)}")
        what = " after ".join(str(each) for each in (fault, delay) if each)
        return f"{what} for {', for '.join(extents)}" if extents else what


@dataclass(frozen=True, slots=True)
class Policy:
    """What `defaults` holds, merged with a route's own keys."""

    retry: Retry = Retry()
    backoff: Backoff = Backoff()
    timeout: Timeout = Timeout()
    budget: Budget | None = Budget()
    breaker: Breaker | None = Breaker()
    bulkhead: Bulkhead | None = None
    hedge: Hedge | None = None
    rate_limit: RateLimit | None = None
    fallback: StaleFallback | UpstreamFallback | FixedFallback | None = None
    deliver: Deliver | None = None
    deduplicate: Deduplicate | None = None
    inject: Inject | None = None
    proxy_status: bool = True

    @property
    def fallback_upstreams(self) -> tuple[str, ...]:
        return self.fallback.names if isinstance(self.fallback, UpstreamFallback) else ()

    @property
    def failover_conditions(self) -> tuple[Condition, ...]:
        return self.fallback.when if self.fallback else ()


@dataclass(frozen=True, slots=True)
class Match:
    prefix: str | None = None
    path: str | None = None
    regex: Regex | None = None
    methods: frozenset[str] | None = None
    hosts: tuple[str, ...] = ()
    headers: Pairs = ()
    query: Pairs = ()
    mount: str = ""  # a service's prefix. `prefix`, `path` and `regex` are about what follows it.


@dataclass(frozen=True, slots=True)
class Route:
    name: str
    upstream: str = DEFAULT_NAME
    match: Match = Match()
    policy: Policy = Policy()
    strip_prefix: bool = False
    passthrough: bool = False  # then `policy` has only its timeouts and `proxy_status` left on

    @property
    def stripped(self) -> str:
        """What is cut from the front of a target."""
        prefix = self.match.prefix if self.strip_prefix else None
        return self.match.mount + (prefix or "").rstrip("/")


@dataclass(frozen=True, slots=True)
class TcpUrl:
    """The user, password and database are for the readiness check only."""

    scheme: TcpScheme
    address: Address
    user: bytes = field(default=b"", repr=False)
    password: bytes = field(default=b"", repr=False)
    database: bytes = b""

    def __str__(self) -> str:
        return f"{self.scheme}://{self.address}"


@dataclass(frozen=True, slots=True)
class TcpService:
    listen: Address
    upstream: TcpUrl
    max_wait: float = 10


@dataclass(frozen=True, slots=True)
class Limits:
    connections: int = 15_000
    header_size: int = 64 * KIB
    header_count: int = 1000
    replay_body: int = 64 * MIB
    buffer_memory: int = 64 * MIB
    buffer_disk: int = GIB
    waiting: int = 10_000


@dataclass(frozen=True, slots=True)
class Log:
    format: Literal["auto", "json", "text"] = "auto"
    level: Literal["debug", "info", "warning", "error"] = "info"
    requests: Literal["notable", "all", "off"] = "notable"


@dataclass(frozen=True, slots=True)
class Shutdown:
    delay: float = 0
    grace: float = 25


@dataclass(frozen=True, slots=True)
class Endpoints(Deliver):
    """Here `sign_with` is for `notify`, as each endpoint has its own secrets."""

    timeout: float = 30  # Standard Webhooks advises 15 to 30 s
    rate_limit: float | None = None  # a second, for each endpoint; None is adaptive
    allow_networks: tuple[Network, ...] = ()
    notify: str | None = field(default=None, repr=False)
    proxy: Proxy | None = None
    no_proxy: str = ""  # the hosts that are reached without it


@dataclass(frozen=True, slots=True)
class Deliveries:
    store: str | None = field(default=None, repr=False)  # a path, or a URL with its password
    keep: float = 7 * 86400
    max_size: int = GIB
    api_token: bytes | None = field(default=None, repr=False)
    endpoints: Endpoints | None = None


@dataclass(frozen=True, slots=True)
class FleetUrl:
    address: Address
    secure: bool = False
    database: int = 0
    user: str = field(default="", repr=False)
    password: str = field(default="", repr=False)

    def __str__(self) -> str:
        return f"{'rediss' if self.secure else 'redis'}://{self.address}/{self.database}"


@dataclass(frozen=True, slots=True)
class Fleet:
    url: FleetUrl
    name: str = DEFAULT_NAME
    tls: Tls = Tls()


@dataclass(frozen=True, slots=True)
class Settings:
    upstreams: tuple[Upstream, ...]
    # Names are unique. With a top-level upstream, the last takes the rest.
    routes: tuple[Route, ...]
    listen: Address = Address("127.0.0.1", 8080)
    listen_tls: ListenTls | None = None
    admin: Address | None = Address("127.0.0.1", 9901)
    trusted_proxies: tuple[Network, ...] = (
        ip_network("127.0.0.0/8"),
        ip_network("::1"),
    )
    limits: Limits = Limits()
    log: Log = Log()
    shutdown: Shutdown = Shutdown()
    deliveries: Deliveries = Deliveries()
    fleet: Fleet | None = None
    tcp: tuple[TcpService, ...] = ()
    recipe_files: tuple[tuple[str, bytes], ...] = field(default=(), repr=False)  # as they were read
