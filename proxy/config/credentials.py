"""A policy's credentials. Whoever can connect to `listen` has the use of them."""

from proxy.policy.settings import Settings


def adds_credentials(settings: Settings) -> bool:
    upstreams = (each.adds_secrets or each.tls.cert_file for each in settings.upstreams)
    deliveries = (route.policy.deliver for route in settings.routes)
    return any(upstreams) or any(each and each.sign_with for each in deliveries)


def may_lend_more(old: Settings, new: Settings) -> bool:
    """Whether callers might be able to do something with credentials that they could not before.

    Almost any edit can bring that about: a secret, a URL, a wider match, a fallback, or a route
    that no longer stands in front of another. So every edit counts.
    """
    return adds_credentials(new) and (new.upstreams, new.routes) != (old.upstreams, old.routes)
