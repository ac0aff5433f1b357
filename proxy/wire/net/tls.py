"""Certificates. Of an upstream, it takes the names and certificates that curl takes, and no others.

OpenSSL verifies the chain. The name is matched here, as it is in curl, because OpenSSL's rules
differ both ways: it refuses `my_api.a.test` under `*.a.test`, and it believes a common name beside
a list of addresses.
"""

import os
import ssl
from collections.abc import Mapping
from ipaddress import IPv4Address, IPv6Address, ip_address
from typing import Any

from proxy.policy.settings import ListenTls, Tls

ONLY_HTTP1 = ("http/1.1",)
EITHER_VERSION = ("h2", "http/1.1")


def server_context(tls: ListenTls) -> ssl.SSLContext:
    """Raises OSError if a file cannot be used."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(tls.cert_file, tls.key_file, password="")
    context.set_alpn_protocols(EITHER_VERSION)
    context.num_tickets = 1  # one is enough to resume, and each adds to every handshake
    if tls.client_ca_file:
        context.verify_mode = ssl.CERT_REQUIRED
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        context.load_verify_locations(tls.client_ca_file)
    return context


def client_context(tls: Tls) -> ssl.SSLContext:
    """Raises OSError if a file cannot be used. Whoever connects with it must ask `is_for`."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname = False
    # Whatever is in ca_file is trusted, though it be an intermediate or the server's own.
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if tls.ca_file:
        context.load_verify_locations(tls.ca_file)
    else:
        context.load_default_certs()
    if tls.cert_file:
        # With no password given, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(tls.cert_file, tls.key_file, password="")
        context.post_handshake_auth = True  # for a server that asks only once it sees the path
    if key_log := os.environ.get("SSLKEYLOGFILE"):
        context.keylog_filename = key_log
    return context


def is_certificate_error(error: BaseException | None) -> bool:
    """Either side may be the one that objects."""
    if isinstance(error, ssl.SSLCertVerificationError):
        return True
    reason = str(getattr(error, "reason", "")) if isinstance(error, ssl.SSLError) else ""
    return "CERTIFICATE" in reason or "UNKNOWN_CA" in reason


def is_for(host: str, certificate: Mapping[str, Any]) -> bool:
    """The last common name counts only where no names or addresses are listed."""
    listed = certificate.get("subjectAltName", ())
    names = [value for kind, value in listed if kind == "DNS"]
    addresses = [_as_address(value) for kind, value in listed if kind == "IP Address"]
    address = _as_address(host)
    if not names and not addresses:
        subject = (pair for part in certificate.get("subject", ()) for pair in part)
        names = [value for kind, value in subject if kind == "commonName"][-1:]
    elif address is not None:
        return address in addresses
    # A wildcard stands for the whole first label, and needs two more behind it.
    parent = host.partition(".")[2]
    fitting = (host, f"*.{parent}") if address is None and "." in parent else (host,)
    return any(name.isascii() and name.lower().removesuffix(".") in fitting for name in names)


def _as_address(text: str) -> IPv4Address | IPv6Address | None:
    try:
        return ip_address(text.strip())
    except ValueError:
        return None
