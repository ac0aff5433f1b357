"""How each proxy is configured and started.

Each gets one careful setup for all measurements: five retries where it can count them, backoff
from 100 ms where it has any, and no resending of a POST. None is told the upstream's capacity.
Where the upstream has several addresses, retry-proxy gets a name for them. The others get the list,
and their own way of leaving one out for 30 s after three failures. No one setting is best in
every fault of replicas, so there they also enter as these (Envoy's are patient too):

-quick    leaves an address out at its first failure; Caddy for 5 s, to be back within its retries
-never    leaves none out, so it has all of them as soon as an outage ends
-checks   asks each address every 2 s for a health path, which fails whenever its requests do
"""

import contextlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

import yaml

from bench.envoy import envoy
from bench.options import CHECK_EVERY, HEALTH_PATH, KEY_RATE, Options
from bench.processes import (
    HOST,
    NAME,
    Command,
    Server,
    free_port,
    program,
    scratch_folder,
    serving,
    with_hosts_file,
    write_hosts,
)

OURS = "retry-proxy"


def our_policy(port: int, upstream: int, options: Options) -> str:
    if options.tcp:
        service = {"listen": f"{HOST}:{port}", "upstream": f"{options.tcp}://{HOST}:{upstream}"}
        return yaml.safe_dump({"admin": f"{HOST}:0", "tcp": [service]})
    defaults: dict[str, Any] = {}
    if options.backoff != Options.backoff:  # otherwise the default schedule is what is measured
        defaults["backoff"] = {"base": f"{options.backoff}s"}
    if options.attempt_timeout:
        defaults["timeout"] = {"attempt": f"{options.give_up_ms}ms"}
    if options.hedge_after:
        defaults["hedge"] = {"after": "p95"}
    if options.rate_limited:
        defaults["rate_limit"] = "adaptive"
    if options.rate_per_key:
        defaults["rate_limit"] = {"rate": f"{KEY_RATE}/s", "per": "credential"}
    target: dict[str, Any] = {"url": f"http://{NAME if options.several else HOST}:{upstream}"}
    if options.ca_file:
        target = {"url": f"https://{HOST}:{upstream}", "tls": {"ca_file": str(options.ca_file)}}
    if options.http2:
        target["protocol"] = "http2"
    if options.health_checks:
        target["health_check"] = {"path": HEALTH_PATH, "every": f"{CHECK_EVERY}s"}
    policy: dict[str, Any] = {
        "listen": f"{HOST}:{port}",
        "admin": f"{HOST}:0",
        "upstream": target,
        "defaults": defaults,
        "routes": [{"name": each[1:], "match": {"prefix": each}} for each in options.prefixes],
        "log": {"requests": "all" if options.access_log else "notable"},
    }
    if options.identity:
        policy["listen"] = {
            "address": policy["listen"],
            "tls": {"cert_file": str(options.identity)},
        }
    if options.services:
        policy["services"] = {
            x["name"]: {"recipe": "openai", **target} for x in policy.pop("routes")
        }
    return yaml.safe_dump(policy)


def retry_proxy(file: Path, port: int, upstream: int, options: Options) -> Command:
    file.write_text(our_policy(port, upstream, options))
    return ["run", str(file)]


def haproxy(file: Path, port: int, upstream: int, options: Options) -> Command:
    if options.tcp:
        return _haproxy_tcp(file, port, upstream, options)
    tls = f"ssl verify required ca-file {options.ca_file}" if options.ca_file else ""
    log = "log stderr format raw local0\n  option httplog" if options.access_log else ""
    h2 = "proto h2" if options.http2 else ""
    table = file.with_suffix(".map")
    table.write_text("".join(f"{each}/ {each[1:]}\n" for each in options.prefixes))
    choice = f"use_backend %[path,map_beg({table},rest)]" if options.routes else ""
    watch = servers = limit = ""
    if options.several:
        servers = "  balance roundrobin\n  option redispatch 1\n"
        watch = f"check downinter {options.leave_out_for // 2}s observe layer7"
        watch += f" error-limit {options.leave_out_after} on-error mark-down"
    if options.health_checks:
        servers += f"  option httpchk GET {HEALTH_PATH}\n"
        watch = f"check inter {CHECK_EVERY}s fall 1 rise 1"
    if options.rate_per_key:
        limit = f"""stick-table type string len 64 size 4k expire 1m store http_req_rate(1s)
  http-request track-sc0 req.hdr(authorization)
  http-request deny deny_status 429 if {{ sc_http_req_rate(0) gt {KEY_RATE} }}"""
    servers += "".join(f"  server {x} {x}:{upstream} {tls} {watch} {h2}\n" for x in options.hosts)
    backends = "".join(
        f"backend {name}\n  http-request disable-l7-retry if METH_POST\n{servers}"
        for name in ["rest", *(each[1:] for each in options.prefixes)]
    )
    file.write_text(f"""
global
  nbthread 1
  maxconn 4000
defaults
  mode http
  timeout connect 2s
  timeout client 60s
  timeout server {options.give_up_ms}ms
  option forwardfor
  option abortonclose
  retries 5
  retry-on conn-failure empty-response response-timeout 502 503 504
  http-reuse always
frontend proxy
  bind {HOST}:{port} {h2} {f"ssl crt {options.identity}" if options.identity else ""}
  {log}
  {limit}
  default_backend rest
  {choice}
{backends}""")
    return ["-f", str(file)]


def _haproxy_tcp(file: Path, port: int, upstream: int, options: Options) -> Command:
    """It gives each connection to the next address."""
    servers = "".join(f"  server {host} {host}:{upstream}\n" for host in options.hosts)
    file.write_text(f"""
global
  nbthread 1
  maxconn 4000
listen relay
  mode tcp
  bind {HOST}:{port}
  balance roundrobin
  timeout connect 2s
  timeout client 1h
  timeout server 1h
{servers}""")
    return ["-f", str(file)]


def nginx_with(file: Path, http: str) -> Command:
    """The arguments for one process that any user may run."""
    kinds = ["client_body", "proxy", "fastcgi", "uwsgi", "scgi"]
    folders = " ".join(f"{kind}_temp_path {file}.{kind};" for kind in kinds)
    file.write_text(f"""
daemon off; master_process off; pid {file}.pid; error_log /dev/null;
events {{ worker_connections 8000; }}
http {{ {folders} keepalive_requests 100000000; client_max_body_size 0; {http} }}
""")
    return ["-e", "stderr", "-c", str(file)]


def nginx(file: Path, port: int, upstream: int, options: Options) -> Command:
    after = options.leave_out_after if options.several else 0
    watch = f"max_fails={after} fail_timeout={options.leave_out_for}s"
    # nginx tries each entry once, and counts failures for each. One that is quick to leave an
    # address out would not try it again anyway.
    repeats = 1 if after == 1 else 6 // len(options.hosts)
    servers = "".join(f"server {host}:{upstream} {watch}; " for host in options.hosts) * repeats
    scheme, tls, more = "http", "", ""
    if options.identity:
        more += f"ssl_certificate {options.identity}; ssl_certificate_key {options.identity};"
        more += "ssl_protocols TLSv1.3;"
    if options.rate_per_key:
        more += f"limit_req_zone $http_authorization zone=keys:1m rate={KEY_RATE}r/s;"
        more += f"limit_req zone=keys burst={KEY_RATE} nodelay;"
    if options.ca_file:
        scheme = "https"
        tls = f"""proxy_ssl_verify on; proxy_ssl_trusted_certificate {options.ca_file};
          proxy_ssl_name localhost; proxy_ssl_protocols TLSv1.3;"""
    locations = "\n".join(
        f"location {each}/ {{ proxy_pass {scheme}://u{'/' * options.services}; }}"
        for each in ["", *options.prefixes]
    )
    http = f"""
  access_log {f"{file}.log" if options.access_log else "off"};
  {more}
  upstream u {{ {servers} keepalive 2048; keepalive_requests 100000000; }}
  map $http_upgrade $connection_header {{ default upgrade; "" ""; }}
  server {{
    listen {HOST}:{port} backlog=4096 {"ssl" if options.identity else ""}; {tls}
    proxy_http_version 1.1; proxy_read_timeout {options.give_up_ms}ms;
    proxy_max_temp_file_size 0; proxy_request_buffering off; client_body_buffer_size 128k;
    proxy_set_header Connection $connection_header; proxy_set_header Upgrade $http_upgrade;
    proxy_set_header X-Forwarded-For $remote_addr;
    proxy_next_upstream error timeout http_429 http_502 http_503 http_504;
    {locations}
  }}"""
    return nginx_with(file, http)


def caddy(file: Path, port: int, upstream: int, options: Options) -> Command:
    """Tried with Caddy 2.11. Debian 12's Caddy 2.6 cannot retry on a status."""
    targets = " ".join(f"{host}:{upstream}" for host in options.hosts)
    watch = "lb_policy round_robin" if options.several else ""
    if options.health_checks:
        watch += f"\n health_uri {HEALTH_PATH}\n health_interval {CHECK_EVERY}s"
    elif options.several and options.leave_out_after:
        watch += f"\n fail_duration {options.leave_out_for}s\n max_fails {options.leave_out_after}"
        watch += "\n unhealthy_status 5xx"
    handlers = "".join(
        f"""
  reverse_proxy {each}/* {targets} {{
    {watch}
    lb_try_duration 10s
    lb_try_interval {2.5 * options.backoff}s
    lb_retry_match expression `method('GET') && {{rp.is_transport_error}} == true`
    lb_retry_match expression `method('GET') && {{rp.status_code}} in [429, 502, 503, 504]`
    transport http {{
      response_header_timeout {options.give_up_ms}ms
      keepalive_idle_conns_per_host 2048
      {f"tls_trust_pool file {options.ca_file}" if options.ca_file else ""}
    }}
  }}"""
        for each in [*options.prefixes, ""]
    )
    file.write_text(f"""
{{
  admin off
  auto_https off
  persist_config off
}}
:{port} {{
  bind {HOST}
  {f"tls {options.identity} {options.identity}" if options.identity else ""}
  {"log" if options.access_log else ""}
  {handlers}
}}
""")
    return ["run", "--adapter", "caddyfile", "--config", str(file)]


@dataclass(frozen=True)
class Setup:
    binary: str
    configure: Callable[[Path, int, int, Options], Command]
    for_replicas: dict[str, Any] = field(default_factory=dict)  # changes to the options


_patient_envoy = partial(envoy, mode="patient")
_QUICK, _NEVER, _CHECKS = {"leave_out_after": 1}, {"leave_out_after": 0}, {"health_checks": True}

CONTENDERS = {
    OURS: Setup(OURS, retry_proxy),
    f"{OURS}-checks": Setup(OURS, retry_proxy, _CHECKS),
    "envoy": Setup("envoy", envoy),
    "envoy-patient": Setup("envoy", _patient_envoy),
    "envoy-guarded": Setup("envoy", partial(envoy, mode="guarded")),
    "envoy-adaptive": Setup("envoy", partial(envoy, mode="adaptive")),
    "envoy-quick": Setup("envoy", _patient_envoy, _QUICK),
    "envoy-checks": Setup("envoy", _patient_envoy, _CHECKS),
    "haproxy": Setup("haproxy", haproxy),
    "haproxy-checks": Setup("haproxy", haproxy, _CHECKS),
    "nginx": Setup("nginx", nginx),
    "nginx-quick": Setup("nginx", nginx, _QUICK),
    "nginx-never": Setup("nginx", nginx, _NEVER),
    "caddy": Setup("caddy", caddy),
    "caddy-quick": Setup("caddy", caddy, _QUICK | {"leave_out_for": 5}),
    "caddy-never": Setup("caddy", caddy, _NEVER),
    "caddy-checks": Setup("caddy", caddy, _CHECKS),
}


def heading(name: str) -> str:
    """As the manual's tables call it."""
    known = {OURS: "ours", "envoy": "Envoy", "haproxy": "HAProxy", "caddy": "Caddy"}
    binary = CONTENDERS[name].binary if name in CONTENDERS else name
    return known.get(binary, binary) + name.removeprefix(binary).replace("-", " ")


def installed(*, modes: bool = False) -> list[str]:
    return [
        name
        for name, setup in CONTENDERS.items()
        if program(setup.binary) and (modes or name == setup.binary)
    ]


def command_for(name: str, file: Path, port: int, upstream: int, options: Options) -> Command:
    """Also writes the configuration to `file`."""
    setup = CONTENDERS[name]
    arguments = setup.configure(file, port, upstream, replace(options, **setup.for_replicas))
    return [*(program(setup.binary) or [setup.binary]), *arguments]


@contextlib.contextmanager
def running(name: str, upstream: int, options: Options) -> Iterator[Server]:
    port, env = free_port(), {}
    if options.collector:
        env["OTEL_EXPORTER_OTLP_ENDPOINT"] = f"http://{HOST}:{options.collector}"
    with scratch_folder() as folder:
        command = command_for(name, folder / "config.yaml", port, upstream, options)
        if options.several and CONTENDERS[name].binary == OURS:
            write_hosts(folder / "hosts", options.hosts)
            command = with_hosts_file(folder / "hosts", command)
        with serving(command, port, env) as server:
            yield server
