"""Every key of the policy file. Checking, inheritance and the JSON Schema all follow from this.

The defaults are those of the classes in `proxy.policy.settings`.
"""

from typing import get_args, get_type_hints

from proxy.config import addresses, builders, deliveries, fleet, proxies, tcp
from proxy.config import http_values as http
from proxy.config import values as value
from proxy.config.shapes import Block, Key, ListOf, MapOf, Scalar
from proxy.config.values import AUTO, DURATION, POSITIVE_DURATION, SWITCH, TIMEOUT, count, or_off
from proxy.policy import settings


def _choice_of(owner: type, field: str) -> Scalar:
    return value.choice(*get_args(get_type_hints(owner)[field]))


TLS = Block(
    {
        "ca_file": Key(value.FILE, "The authorities to trust in place of the system's (PEM)."),
        "cert_file": Key(value.FILE, "The client certificate (PEM)."),
        "key_file": Key(value.FILE, "Its private key, if cert_file does not hold it."),
        "server_name": Key(addresses.SERVER_NAME, "The name for SNI and verification."),
    },
    build=builders.build_tls,
)

LISTEN_TLS = Block(
    {
        "cert_file": Key(value.FILE, "The proxy's certificate, then any intermediates (PEM)."),
        "key_file": Key(value.FILE, "Its private key, if cert_file does not hold it."),
        "client_ca_file": Key(value.FILE, "Callers must show a certificate from these (PEM)."),
    },
    off=None,
    build=builders.build_listen_tls,
    example="{cert_file: cert.pem, key_file: key.pem}",
)

LISTEN = Block(
    {
        "address": Key(addresses.LISTEN, "A port, host:port or unix:/path."),
        "tls": Key(LISTEN_TLS, "Callers connect over TLS."),
    },
    build=builders.as_written,
    shorthand=("address", addresses.LISTEN),
)

HEALTH_CHECK = Block(
    {
        "path": Key(http.TARGET, "What to GET from each address."),
        "every": Key(value.INTERVAL, "The time between two checks of one address."),
    },
    settings.HealthCheck(""),
    off=None,
    build=builders.build_health_check,
    example="{path: /healthz, every: 5s}",
)

UPSTREAM = Block(
    {
        "url": Key(addresses.URLS, "One or more URLs. Path and query join each target.", "urls"),
        "protocol": Key(
            _choice_of(settings.Upstream, "protocol"), "auto is HTTP/2 for gRPC, else HTTP/1.1."
        ),
        "host_header": Key(addresses.HOST_HEADER, "auto, preserve, rewrite or a literal name."),
        "forwarded_headers": Key(AUTO, "Whether to set X-Forwarded-*."),
        "set_headers": Key(http.SENT_HEADERS, "Headers to set on every request."),
        "remove_headers": Key(http.REMOVED_HEADERS, "Headers to remove from every request."),
        "rewrite_urls": Key(SWITCH, "Point Location and Link at the proxy."),
        "tls": Key(TLS, "Certificates for https URLs."),
        "proxy": Key(proxies.PROXY, "A forward proxy for https URLs, or off. Beats HTTPS_PROXY."),
        "max_connections": Key(count(1), "The most connections open at once."),
        "pool_idle": Key(TIMEOUT, "An unused connection is closed after this."),
        "max_connection_age": Key(TIMEOUT, "An older connection is not used again."),
        "health_check": Key(HEALTH_CHECK, "Leave out the addresses that fail a regular GET."),
        "shared": Key(
            AUTO,
            "Whether a fleet shares its outages and rates. auto is off for this machine.",
        ),
    },
    settings.Upstream("", ()),
    build=builders.build_upstream,
    shorthand=("url", addresses.URLS),
)

WAIT = Block(
    {
        "header": Key(http.HEADER_NAME, "The response header that states the wait."),
        "format": Key(_choice_of(settings.HeaderWait, "format"), "How to read its value."),
    },
    settings.HeaderWait(""),
    build=builders.build_header_wait,
    shorthand=(None, DURATION),
)

_CONDITION = {
    "status": Key(http.statuses(needs_one=True), "The status is one of these.", "statuses"),
    "headers": Key(http.WANTED_HEADERS, 'Each header has this value; "*" means any.'),
    "body": Key(value.REGEX, "This regular expression is found in a body of up to 64 KiB."),
}
UNLESS = Block(_CONDITION, build=builders.build_condition)
_UNPROCESSED = {"unprocessed": Key(SWITCH, "Such a response means that nothing ran.")}
WHEN = Block(
    {**_CONDITION, "wait": Key(WAIT, "Stands in for a missing Retry-After."), **_UNPROCESSED},
    build=builders.build_condition,
)
FAIL_OVER_WHEN = Block(_CONDITION | _UNPROCESSED, build=builders.build_condition)

RETRY = Block(
    {
        "max_retries": Key(count(0, 100_000), "The most attempts after the first."),
        "statuses": Key(http.statuses(), "Statuses to retry, such as 503, 5xx or 500-504."),
        "grpc_statuses": Key(http.GRPC_STATUSES, "gRPC statuses to retry, such as UNAVAILABLE."),
        "errors": Key(http.ERRORS, "Failures without a response to retry."),
        "idempotent_methods": Key(http.methods(), "Methods that are safe to send twice."),
        "idempotency_key": Key(
            _choice_of(settings.Retry, "idempotency_key"),
            "Whether an Idempotency-Key makes a write safe to send twice.",
        ),
        "unprocessed_statuses": Key(http.statuses(400), "Statuses that mean that nothing ran."),
        "max_retry_after": Key(DURATION, "The most that Retry-After may delay one request."),
        "when": Key(ListOf(WHEN), "More responses to retry."),
        "unless": Key(ListOf(UNLESS), "Responses never to retry."),
        "give_up_headers": Key(http.SENT_HEADERS, "Added to the response when retries ran out."),
    },
    settings.Retry(),
    off=settings.NO_RETRY,
)

_SCHEDULE = {
    "base": Key(DURATION, "The ceiling of the first wait."),
    "factor": Key(value.number(1, 1000), "Each ceiling is this many times the last."),
    "max": Key(DURATION, "The highest ceiling."),
    "jitter": Key(_choice_of(settings.Backoff, "jitter"), "How a wait is drawn."),
}
BACKOFF = Block(
    {
        **_SCHEDULE,
        "stretch": Key(
            SWITCH,
            "Spread a lone request's retries up to breaker.max_wait. "
            "Unless it is written, max_retries or another backoff key switches it off.",
        ),
    },
    settings.Backoff(),
    example="{base: 100ms, max: 30s}",
)
DELIVER_BACKOFF = Block(_SCHEDULE, settings.Deliver().backoff, example="{base: 1s, max: 1h}")

TIMEOUTS = Block(
    {
        "connect": Key(TIMEOUT, "For one connection, with DNS and TLS."),
        "attempt": Key(TIMEOUT, "From the request's last byte to the response head."),
        "total": Key(TIMEOUT, "For all attempts and waits, up to the response head."),
        "idle": Key(TIMEOUT, "For silence in any phase. Never retried."),
    },
    settings.Timeout(),
    off=settings.Timeout(connect=None, attempt=None, total=None, idle=None),
    example="{attempt: 5s} for each attempt, or {total: 5s} for all together",
)

BUDGET = Block(
    {
        "ratio": Key(value.number(0, 10), "Retries earned by each first attempt that succeeds."),
        "min_per_second": Key(value.number(0), "Retries earned each second."),
        "burst": Key(count(1), "The most retries that can be saved up."),
    },
    settings.Budget(),
    off=None,
)

BREAKER = Block(
    {
        "failures": Key(count(1), "It opens when this many requests in a row fail."),
        "max_wait": Key(or_off(DURATION, 0.0), "Callers are held until it has been open so long."),
    },
    settings.Breaker(),
    off=None,
)

BULKHEAD = Block(
    {
        "max_in_flight": Key(count(1), "The most attempts under way at once."),
        "max_waiting": Key(count(0), "The most requests in line for a turn."),
    },
    settings.Bulkhead(),
    off=None,
)

HEDGE = Block(
    {"after": Key(value.HEDGE_AFTER, "A time, or a percentile of the route's latency.", Key.WHOLE)},
    settings.Hedge(),
    off=None,
    example="{after: p95} or {after: 50ms}",
)

RATE_LIMIT = Block(
    {
        "rate": Key(value.RATE, "adaptive, or a rate such as 100/s.", "per_second"),
        "per": Key(http.LIMITED_PER, "Whose rate it is: route, credential or a header's name."),
    },
    settings.RateLimit(),
    off=None,
    shorthand=("rate", value.RATE),
)

FALLBACK = Block(
    {
        "stale": Key(POSITIVE_DURATION, "Serve the last good response, up to this old.", "max_age"),
        "upstream": Key(value.NAMES, "Ask these other upstreams or services, in order.", "names"),
        "send_credentials": Key(AUTO, "Whether those upstreams get the caller's credentials."),
        "status": Key(count(200, 599), "The status of a fixed response."),
        "headers": Key(http.SENT_HEADERS, "The headers of a fixed response."),
        "body": Key(value.BODY, "The body of a fixed response."),
        "after": Key(count(1), "Try it after this many failed attempts, or if there is a wait."),
        "when": Key(ListOf(FAIL_OVER_WHEN), "Try it at once after such a response."),
    },
    off=None,
    build=builders.build_fallback,
    example="{stale: 5m}, {upstream: name} or {status: 200, body: text}",
)

DELIVER = Block(
    {
        "for": Key(POSITIVE_DURATION, "How long to keep trying.", "lifetime"),
        "backoff": Key(DELIVER_BACKOFF, "The waits between a delivery's attempts."),
        "concurrency": Key(count(1), "The most deliveries under way at once."),
        "sign_with": Key(value.SIGNING_KEYS, "Standard Webhooks secrets. Each signs each attempt."),
        "give_up_on": Key(http.statuses(300), "Statuses that make a dead letter at once."),
    },
    settings.Deliver(),
    off=None,
)

DEDUPLICATE = Block(
    {
        "store": Key(deliveries.STORE, "A SQLite file, or a postgresql:// URL."),
        "keep": Key(POSITIVE_DURATION, "A key and its answer are forgotten after this."),
        "require": Key(SWITCH, "Refuse a POST or PATCH that has no key."),
    },
    settings.Deduplicate(),
    off=None,
    example="{store: keys.db}",
)

INJECT = Block(
    {
        "status": Key(count(400, 599), "Answer this in the upstream's place."),
        "headers": Key(http.SENT_HEADERS, "The headers of that answer, such as Retry-After."),
        "error": Key(value.choice("refused", "reset", "timeout", "cut"), "Or fail in this way."),
        "delay": Key(DURATION, "Make the answer or the error come this much later."),
        "share": Key(value.SHARE, "The part of all attempts that it strikes."),
        "for": Key(POSITIVE_DURATION, "It strikes only for this long.", "length"),
        "every": Key(POSITIVE_DURATION, "And then again, this often."),
    },
    settings.Inject(),
    off=None,
    build=builders.build_inject,
    example="{status: 503, share: 30%} or {error: refused, for: 5s, every: 1m}",
)

POLICY = Block(
    {
        "retry": Key(RETRY, "What is retried, and how often."),
        "backoff": Key(BACKOFF, "The waits between attempts."),
        "timeout": Key(TIMEOUTS, "Time limits. 0 is off."),
        "budget": Key(BUDGET, "Limits the retries of a whole route."),
        "breaker": Key(BREAKER, "Holds callers while the upstream is down."),
        "bulkhead": Key(BULKHEAD, "Limits a route's concurrent attempts."),
        "hedge": Key(HEDGE, "Sends a second copy of a slow GET or HEAD."),
        "rate_limit": Key(RATE_LIMIT, "Spaces attempts out, at a stated or a learnt rate."),
        "fallback": Key(FALLBACK, "What the caller gets when retrying stops."),
        "deliver": Key(DELIVER, "Answer 202 and deliver in the background."),
        "deduplicate": Key(DEDUPLICATE, "Run each Idempotency-Key once, and replay its answer."),
        "inject": Key(INJECT, "Fake faults of the upstream, to rehearse."),
        "proxy_status": Key(SWITCH, "Whether callers see the Proxy-Status header."),
    },
    settings.Policy(),
    example="{retry: {max_retries: 3}}",
)

MATCH = Block(
    {
        "prefix": Key(http.PREFIX, "The path starts with these whole segments."),
        "path": Key(http.PATH, "The whole path. {name} stands for one segment."),
        "regex": Key(http.PATH_REGEX, "This regular expression is found in the path."),
        "methods": Key(http.methods(needs_one=True), "The method is one of these."),
        "host": Key(addresses.HOSTS, "The Host header, such as *.example.com.", "hosts"),
        "headers": Key(http.WANTED_HEADERS, 'Each header has this value; "*" means any.'),
        "query": Key(http.WANTED_QUERY, 'Each parameter has this value; "*" means any.'),
    },
    build=builders.build_match,
    example="{prefix: /orders}",
)

ROUTE = Block(
    {
        "name": Key(value.NAME, "Labels logs, metrics and stored deliveries."),
        "match": Key(MATCH, "Which requests take this route. All given parts must hold."),
        "upstream": Key(value.NAME, "The name of one of upstreams."),
        "strip_prefix": Key(SWITCH, "Remove match.prefix from the target."),
        "passthrough": Key(SWITCH, "One attempt, never held, never counted."),
        **POLICY.keys,
    },
    build=builders.with_place,
    example="{match: {prefix: /orders}, retry: {max_retries: 2}}",
)

SERVICE = Block(
    {
        "recipe": Key(value.FILE, "The name of a shipped recipe, or the path of a policy file."),
        "prefix": Key(http.PREFIX, "Where it is mounted. /NAME, unless it has a host."),
        "host": MATCH.keys["host"],
        "defaults": Key(POLICY, "Overrides the recipe's defaults, key by key."),
        **UPSTREAM.keys,
    },
    build=builders.with_place,
    shorthand=("url", addresses.URLS),
)

TCP = Block(
    {
        "listen": Key(addresses.LISTEN, "Where clients connect: a port, host:port or unix:/path."),
        "upstream": Key(tcp.URL, "A postgresql://, redis://, rediss:// or tcp:// URL."),
        "max_wait": Key(or_off(DURATION, 0.0), "The longest wait for the server; 10s if unset."),
    },
    build=tcp.build_service,
    example='{listen: 5432, upstream: "postgresql://db:5432"}',
)

LIMITS = Block(
    {
        "connections": Key(count(1), "The most callers connected at once."),
        "header_size": Key(value.size(settings.KIB), "The largest message head."),
        "header_count": Key(count(1), "The most fields in a message head."),
        "replay_body": Key(or_off(value.size(), 0), "A larger request body loses its retries."),
        "buffer_memory": Key(value.size(), "Memory for all buffers together."),
        "buffer_disk": Key(or_off(value.size(), 0), "Disk for all request bodies together."),
        "waiting": Key(count(0), "The most requests held or backing off at once."),
    },
    settings.Limits(),
)

LOG = Block(
    {
        "format": Key(_choice_of(settings.Log, "format"), "auto is text on a terminal, else JSON."),
        "level": Key(_choice_of(settings.Log, "level"), "The lowest level that is written."),
        "requests": Key(_choice_of(settings.Log, "requests"), "Which requests get a line."),
    },
    settings.Log(),
    example="{level: debug} or {requests: off}",
)

SHUTDOWN = Block(
    {
        "delay": Key(or_off(DURATION, 0.0), "After SIGTERM, serve on while unready for so long."),
        "grace": Key(DURATION, "The time that requests get to finish."),
    },
    settings.Shutdown(),
)

ENDPOINTS = Block(
    {
        **DELIVER.keys,
        "sign_with": Key(value.SIGNING_KEYS, "Standard Webhooks secrets for what notify gets."),
        "timeout": Key(POSITIVE_DURATION, "From an event's last byte to the head of its answer."),
        "rate_limit": Key(value.RATE, "For each endpoint: adaptive, or a rate such as 100/s."),
        "allow_networks": Key(addresses.NETWORKS, "Private ranges that endpoints may use."),
        "notify": Key(deliveries.NOTIFY, "Told when an event dies or an endpoint is disabled."),
        "proxy": UPSTREAM.keys["proxy"],
    },
    settings.Endpoints(),
    off=None,
)

DELIVERIES = Block(
    {
        "store": Key(deliveries.STORE, "A SQLite file, or a postgresql:// URL."),
        "keep": Key(DURATION, "Finished deliveries are removed after this."),
        "max_size": Key(value.size(1), "Past this size, new deliveries get 503."),
        "api_token": Key(deliveries.TOKEN, "Switches on /api on the admin port, for this bearer."),
        "endpoints": Key(ENDPOINTS, "Sends events to URLs that are given through the API."),
    },
    settings.Deliveries(),
)

FLEET_TLS = Block(
    {name: TLS.keys[name] for name in ("ca_file", "cert_file", "key_file")}, build=TLS.build
)

FLEET = Block(
    {
        "url": Key(fleet.URL, "A redis:// or rediss:// URL of Valkey or Redis."),
        "name": Key(value.NAME, "Only proxies with the same name share."),
        "tls": Key(FLEET_TLS, "Certificates for a rediss:// URL."),
    },
    off=None,
    build=fleet.build_fleet,
    shorthand=("url", fleet.URL),
)

FILE = Block(
    {
        "listen": Key(LISTEN, "Where callers connect: a port, host:port or unix:/path."),
        "admin": Key(addresses.ADMIN, "Where health, metrics and status are served, or off."),
        "upstream": Key(UPSTREAM, "Where requests go unless their route names another upstream."),
        "trusted_proxies": Key(addresses.NETWORKS, "Whose X-Forwarded-* headers are believed."),
        "upstreams": Key(MapOf(value.parse_name, UPSTREAM), "Further upstreams, by name."),
        "services": Key(MapOf(value.parse_name, SERVICE), "Recipes to mount, by name."),
        "defaults": Key(POLICY, "The policy that routes inherit, key by key. Services do not."),
        "routes": Key(ListOf(ROUTE), "The first that matches a request picks its policy."),
        "tcp": Key(ListOf(TCP), "Databases and other services whose connections are held."),
        "limits": Key(LIMITS, "Bounds on memory, disk and waiting."),
        "log": Key(LOG, "What is written to standard error."),
        "shutdown": Key(SHUTDOWN, "What happens on SIGTERM."),
        "deliveries": Key(DELIVERIES, "The store for background deliveries."),
        "fleet": Key(FLEET, "Where proxies share outages and rates."),
    },
    settings.Settings((), ()),
    build=builders.as_written,
    example="upstream: http://127.0.0.1:8000",
)
