"""The routes and upstreams that one version of the policy asks for."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from ssl import SSLContext

from proxy.engine.route import Commons, Observer, Route
from proxy.engine.upstream import Upstream
from proxy.policy import settings
from proxy.wire.dialer import tls_context
from proxy.wire.pool import Pool


class SetupError(Exception):
    """Something that a valid policy names cannot be used. Its text is one line for the user."""


def tls_fingerprint(upstream: settings.Upstream) -> bytes:
    """Changes when a TLS file does. One that cannot be read is reported when it is loaded."""
    digest = hashlib.sha256()
    for name in (upstream.tls.ca_file, upstream.tls.cert_file, upstream.tls.key_file):
        try:
            contents = Path(name).read_bytes() if name else None
            digest.update(repr(contents).encode())
        except OSError as error:
            digest.update(repr(error.errno).encode())
    return digest.digest()


class Runtime:
    """Building one changes nothing that is running, so a faulty reload leaves no trace."""

    def __init__(
        self,
        policy: settings.Settings,
        commons: Commons,
        observer_for: Callable[[settings.Route], Observer],
        previous: "Runtime | None" = None,
    ) -> None:
        self.settings = policy
        self.fingerprints = {each.name: tls_fingerprint(each) for each in policy.upstreams}
        # By fingerprint. Upstreams share them, as loading the system's authorities is slow.
        self._contexts: dict[bytes, SSLContext] = {}
        self.upstreams: dict[str, Upstream] = {
            each.name: self._unchanged(each, previous) or self._connect(each, commons)
            for each in policy.upstreams
        }
        before = previous.routes if previous else {}
        self.routes: dict[str, Route] = {
            each.name: Route(
                each, self.upstreams, commons, observer_for(each), before.get(each.name)
            )
            for each in policy.routes
        }

    def retire(self, successor: "Runtime | None") -> None:
        for name, upstream in self.upstreams.items():
            if successor is None or successor.upstreams.get(name) is not upstream:
                upstream.retire()

    def _unchanged(self, wanted: settings.Upstream, previous: "Runtime | None") -> Upstream | None:
        name = wanted.name
        if previous is None or previous.fingerprints.get(name) != self.fingerprints[name]:
            return None
        return previous.upstreams[name] if previous.upstreams[name].settings == wanted else None

    def _connect(self, upstream: settings.Upstream, commons: Commons) -> Upstream:
        context = None
        if any(url.secure for url in upstream.urls):
            files = self.fingerprints[upstream.name]
            context = self._contexts[files] = self._contexts.get(files) or _load_tls(upstream)
        pools = [Pool(upstream, url, context, commons.quotas) for url in upstream.urls]
        return Upstream(upstream, pools, commons.random)


def _load_tls(upstream: settings.Upstream) -> SSLContext:
    try:
        return tls_context(upstream.tls)
    except OSError as error:
        cause = getattr(error, "reason", None) or error.strerror
        raise SetupError(
            f"upstream {upstream.name}: its tls files cannot be used ({cause}); "
            "they must be readable PEM, and the key must be unencrypted and fit the certificate"
        ) from None
