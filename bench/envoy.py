"""Envoy's configuration. It enters the fault scenarios four times, as each mode wins somewhere.

patient    retries for about ten seconds, as long as retry-proxy holds callers
guarded    has its 20% retry budget and its admission control on
adaptive   has its adaptive concurrency limit on
"""

import json
from pathlib import Path
from typing import Any

from bench.options import CHECK_EVERY, HEALTH_PATH, KEY_RATE, Options
from bench.processes import HOST, Command

Json = dict[str, Any]

LIMITS = ["max_retries", "max_connections", "max_pending_requests", "max_requests"]


def envoy(file: Path, port: int, upstream: int, options: Options, mode: str = "") -> Command:
    handler = _extension(
        "extensions.filters.network.http_connection_manager.v3.HttpConnectionManager",
        stat_prefix="s",
        use_remote_address=True,
        upgrade_configs=[{"upgrade_type": "websocket"}],
        http_filters=[
            *_guards(mode),
            *_key_rates(options),
            _extension("extensions.filters.http.router.v3.Router"),
        ],
        route_config={
            "virtual_hosts": [{"name": "v", "domains": ["*"], "routes": _routes(options, mode)}]
        },
        **_telemetry(options),
    )
    if options.tcp:
        kind = "extensions.filters.network.tcp_proxy.v3.TcpProxy"
        handler = _extension(kind, stat_prefix="s", cluster="u")
    clusters = [_cluster("u", upstream, options.hosts) | _limits(mode) | _tls(options)]
    if options.http2:
        clusters[0]["http2_protocol_options"] = {}
    if options.several:
        clusters[0]["outlier_detection"] = {
            "consecutive_5xx": options.leave_out_after,
            "base_ejection_time": f"{options.leave_out_for}s",
            "max_ejection_percent": 67,
        }
    if options.health_checks:
        every = dict.fromkeys(["timeout", "interval", "no_traffic_interval"], f"{CHECK_EVERY}s")
        at_once = {"unhealthy_threshold": 1, "healthy_threshold": 1}
        clusters[0]["health_checks"] = [
            {"http_health_check": {"path": HEALTH_PATH}, **every, **at_once}
        ]
    if options.collector:
        clusters.append(_cluster("collector", options.collector))
    listener = {
        **_address(port),
        "filter_chains": [{"filters": [handler], **_tls_to_callers(options)}],
    }
    resources = {"listeners": [listener], "clusters": clusters}
    file.write_text(json.dumps({"static_resources": resources}))
    return ["-c", str(file), "--concurrency", "1", "-l", "error", "--disable-hot-restart"]


def _extension(kind: str, **settings: Any) -> Json:
    url = f"type.googleapis.com/envoy.{kind}"
    return {"name": kind, "typed_config": {"@type": url, **settings}}


def _address(port: int, host: str = HOST) -> Json:
    return {"address": {"socket_address": {"address": host, "port_value": port}}}


def _cluster(name: str, port: int, hosts: tuple[str, ...] = (HOST,)) -> Json:
    endpoints = [{"lb_endpoints": [{"endpoint": _address(port, host)} for host in hosts]}]
    return {"name": name, "load_assignment": {"cluster_name": name, "endpoints": endpoints}}


def _routes(options: Options, mode: str) -> list[Json]:
    def route(match: Json, retry_on: str) -> Json:
        retry = {
            "retry_on": retry_on,
            "retriable_status_codes": [429],
            "num_retries": 22 if mode == "patient" else 5,
            "per_try_timeout": f"{options.give_up_ms / 1000}s",
            "retry_back_off": {
                "base_interval": "0.001s" if options.hedge_after else f"{options.backoff}s",
                "max_interval": "1s" if mode == "patient" else "30s",
            },
            "rate_limited_retry_back_off": {"reset_headers": [{"name": "retry-after"}]},
        }
        if options.several:
            other = _extension("extensions.retry.host.previous_hosts.v3.PreviousHostsPredicate")
            retry |= {"retry_host_predicate": [other], "host_selection_retry_max_attempts": 3}
        hedge = {"hedge_on_per_try_timeout": bool(options.hedge_after)}
        action = {"cluster": "u", "timeout": "60s", "retry_policy": retry, "hedge_policy": hedge}
        if options.services:
            action["prefix_rewrite"] = "/"
        return {"match": match, "route": action}

    transient = "gateway-error,reset,connect-failure,retriable-status-codes"
    method = {"name": ":method", "string_match": {"safe_regex": {"regex": "GET|HEAD|PUT|DELETE"}}}
    return [
        *(route({"prefix": f"{each}/"}, transient) for each in options.prefixes),
        route({"prefix": "/", "headers": [method]}, transient),
        route({"prefix": "/"}, "connect-failure,reset-before-request"),
    ]


def _guards(mode: str) -> list[Json]:
    if mode == "adaptive":
        controller = {
            "concurrency_limit_params": {"concurrency_update_interval": "0.1s"},
            "min_rtt_calc_params": {"interval": "60s"},
        }
        limiter = "extensions.filters.http.adaptive_concurrency.v3.AdaptiveConcurrency"
        return [_extension(limiter, gradient_controller_config=controller)]
    if mode == "guarded":
        admission = "extensions.filters.http.admission_control.v3.AdmissionControl"
        return [_extension(admission, success_criteria={}, sampling_window="5s")]
    return []


def _key_rates(options: Options) -> list[Json]:
    if not options.rate_per_key:
        return []
    bucket = {
        "token_bucket": {"max_tokens": KEY_RATE, "tokens_per_fill": KEY_RATE, "fill_interval": "1s"}
    }
    always = {"default_value": {"numerator": 100}}
    by_key = {"request_headers": {"header_name": "authorization", "descriptor_key": "key"}}
    limiter = _extension(
        "extensions.filters.http.local_ratelimit.v3.LocalRateLimit",
        stat_prefix="keys",
        filter_enabled=always,
        filter_enforced=always,
        rate_limits=[{"actions": [by_key]}],
        descriptors=[{"entries": [{"key": "key"}], **bucket}],
        max_dynamic_descriptors=4096,
        always_consume_default_token_bucket=False,
        **bucket,
    )
    return [limiter]


def _limits(mode: str) -> Json:
    limits: Json = dict.fromkeys(LIMITS, 10_000)
    if mode == "guarded":
        limits["retry_budget"] = {"budget_interval": "10s", "min_retry_concurrency": 10}
    return {"circuit_breakers": {"thresholds": [limits]}}


def _tls(options: Options) -> Json:
    if not options.ca_file:
        return {}
    trust = {"validation_context": {"trusted_ca": {"filename": str(options.ca_file)}}}
    kind = "extensions.transport_sockets.tls.v3.UpstreamTlsContext"
    versions = {"tls_params": {"tls_maximum_protocol_version": "TLSv1_3"}}
    return {"transport_socket": _extension(kind, common_tls_context=trust | versions)}


def _tls_to_callers(options: Options) -> Json:
    if not options.identity:
        return {}
    file = {"filename": str(options.identity)}
    identity = {"tls_certificates": [{"certificate_chain": file, "private_key": file}]}
    kind = "extensions.transport_sockets.tls.v3.DownstreamTlsContext"
    return {"transport_socket": _extension(kind, common_tls_context=identity)}


def _telemetry(options: Options) -> Json:
    settings: Json = {}
    if options.access_log:
        settings["access_log"] = [_extension("extensions.access_loggers.stream.v3.StderrAccessLog")]
    if options.collector:
        uri = f"http://{HOST}:{options.collector}/v1/traces"
        service = {"http_uri": {"uri": uri, "cluster": "collector", "timeout": "5s"}}
        kind = "config.trace.v3.OpenTelemetryConfig"
        tracer = _extension(kind, http_service=service, service_name="bench")
        settings["tracing"] = {"provider": tracer, "spawn_upstream_span": True}
    return settings
