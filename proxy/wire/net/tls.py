"""TLS towards upstreams."""

import ssl

from proxy.policy.settings import Tls


def tls_context(tls: Tls) -> ssl.SSLContext:
    """Raises OSError if a file cannot be used."""
    context = ssl.create_default_context(cafile=tls.ca_file)
    # Python 3.13 turns this on, and it refuses many private CAs that other clients accept.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.set_alpn_protocols(["http/1.1"])
    if tls.cert_file:
        # With no password given, OpenSSL would ask for one on the terminal.
        context.load_cert_chain(tls.cert_file, tls.key_file, password="")
    return context


def is_certificate_error(error: BaseException | None) -> bool:
    """Either side may be the one that objects."""
    reason = str(getattr(error, "reason", "")) if isinstance(error, ssl.SSLError) else ""
    return "CERTIFICATE" in reason or "UNKNOWN_CA" in reason
