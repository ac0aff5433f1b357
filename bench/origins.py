"""The healthy upstreams of the overhead cases: nginx, nghttpd for HTTP/2, and streamer.py."""

import contextlib
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import trustme

from bench.contenders import nginx_with
from bench.processes import HOST, free_port, program, replica_hosts, scratch_folder, serving

KIB, MIB = 1 << 10, 1 << 20
REPLICAS = replica_hosts(3)  # which answer as `plain` does, on its port
FILES = {"100": 100, "64k": 64 * KIB, "1m": MIB, "100m": 100 * MIB}


@dataclass
class Origins:
    ports: dict[str, int]  # plain, tls, flaky, collector, streamer, http2
    ca_file: Path
    identity: Path


@contextlib.contextmanager
def origins() -> Iterator[Origins]:
    names = "plain", "tls", "flaky", "collector", "streamer", "http2"
    ports = {name: free_port() for name in names}
    with scratch_folder() as folder:
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        identity = authority.issue_cert("localhost", HOST)
        identity.private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        (folder / "files").mkdir()
        for name, size in FILES.items():
            (folder / "files" / name).write_bytes(b"x" * size)
        nginx = [*(program("nginx") or []), *nginx_with(folder / "conf", _sites(folder, ports))]
        streamer = [sys.executable, "-m", "bench.streamer", str(ports["streamer"])]
        with contextlib.ExitStack() as running:
            running.enter_context(serving(nginx, ports["plain"]))
            running.enter_context(serving(streamer, ports["streamer"]))
            if nghttpd := program("nghttpd"):
                options = "--no-tls", "-a", HOST, "-d", str(folder), "--trailer", "grpc-status: 0"
                windows = "-w", "24", "-W", "26"
                command = [*nghttpd, *options, *windows, str(ports["http2"])]
                running.enter_context(serving(command, ports["http2"]))
            yield Origins(ports, folder / "ca.pem", folder / "server.pem")


def _sites(folder: Path, ports: dict[str, int]) -> str:
    answer = f"return 200 {'x' * KIB};"
    many = " ".join(f"add_header X-Field-{n} value-of-field-{n};" for n in range(45))
    replicas = " ".join(f"listen {host}:{ports['plain']} backlog=4096;" for host in REPLICAS)
    return f"""
  access_log off; sendfile on; open_file_cache max=8; add_header Cache-Control no-store;
  ssl_protocols TLSv1.3;
  ssl_certificate {folder}/server.pem; ssl_certificate_key {folder}/server.pem;
  split_clients $request_id $fails {{ 25% 1; * 0; }}
  server {{
    listen {HOST}:{ports["plain"]} backlog=4096; listen {HOST}:{ports["tls"]} ssl;
    {replicas}
    location / {{ {answer} }}
    location /headers {{ {many} {answer} }}
    location /files/ {{ root {folder}; }}
  }}
  server {{ listen {HOST}:{ports["flaky"]}; if ($fails) {{ return 503; }} {answer} }}
  server {{ listen {HOST}:{ports["collector"]}; return 200; }}"""
