"""The forward proxy on the way to an https upstream, from the key `proxy` or the environment."""

from collections.abc import Mapping
from dataclasses import replace

from proxy.config.addresses import is_loopback, parse_url, reaches
from proxy.config.mistakes import Invalid
from proxy.config.places import Place
from proxy.config.shapes import OFF, ON, Scalar
from proxy.policy.no_proxy import is_excepted
from proxy.policy.settings import Address, Endpoints, Proxy, Settings, Upstream, Url

BY_KEY = "the key proxy"


def _proxy(text: str) -> Proxy:
    text = text.strip()
    if "://" not in text and not text.lower().startswith(("unix:", "http:", "https:")):
        text = f"http://{text}"  # as curl reads it
    if not text.lower().startswith("http://"):
        raise Invalid("is not a plain HTTP proxy; write one like http://proxy.internal:3128")
    written = parse_url(text)
    if written.url.path or written.url.query:
        raise Invalid("has a path or query; write one like http://proxy.internal:3128")
    return Proxy(written.url.address, written.login)


def _proxy_or_off(text: str) -> Proxy | None:
    word = text.strip().lower()
    if word in (*ON, "auto", "none"):  # they would pass for host names
        raise Invalid("is not a choice here; write a URL or off, or remove the key")
    return None if word in OFF else _proxy(text)


PROXY = Scalar(
    _proxy_or_off, "http://proxy.internal:3128", lambda _: None, True, words=OFF, pattern=".+"
)


def through(proxy: Proxy | None, urls: tuple[Url, ...], place: Place) -> tuple[Url, ...]:
    """`urls` under the key `proxy`, which is at `place`."""
    if proxy and not any(url.secure for url in urls):
        place.report("has no effect on a plain URL; start the URL with https://")
    return tuple(replace(x, proxy=proxy, proxy_reason=BY_KEY) if x.secure else x for x in urls)


def with_proxies(upstream: Upstream, own: list[Address], place: Place) -> Upstream:
    """The environment decides where the key has not. `own` are the addresses that we listen on."""
    if not place["proxy"]:
        return replace(upstream, urls=tuple(_by_environment(x, own, place) for x in upstream.urls))
    if any(url.proxy and _is_among(url.proxy, own) for url in upstream.urls):
        place["proxy"].report("is this proxy's own address; name the forward proxy, or write off")
    return upstream


def for_endpoints(endpoints: Endpoints, settings: Settings, place: Place) -> Endpoints:
    """Their hosts are not known yet, so NO_PROXY is kept for later."""
    if place["proxy"]:
        return endpoints
    own = [settings.listen] if settings.upstreams else []
    anywhere = _by_environment(Url(Address("any.invalid", 443), secure=True), own, place)
    _, exceptions = _variable(place.source.environ, "no_proxy")
    return replace(
        endpoints, proxy=anywhere.proxy, no_proxy=f"localhost,127.0.0.0/8,::1,{exceptions}"
    )


def _by_environment(url: Url, own: list[Address], place: Place) -> Url:
    name, text = _variable(place.source.environ, "https_proxy")
    if not url.secure or not text:
        return url
    host = url.address.host.removesuffix(".")
    exceptions_name, exceptions = _variable(place.source.environ, "no_proxy")
    if is_excepted(host, exceptions):
        return replace(url, proxy_reason=exceptions_name)
    if is_loopback(host):  # the forward proxy would take that for its own machine
        return replace(url, proxy_reason=f"{name} is not used for loopback")
    try:
        proxy = _proxy(text)
    except (Invalid, UnicodeError) as error:
        problem = error if isinstance(error, Invalid) else "is not valid text"
        place.report(f"{name} {problem}. To connect directly, write proxy: off or set NO_PROXY")
        return url
    if _is_among(proxy, own):  # a sidecar often shares the environment of the app that uses it
        return replace(url, proxy_reason=f"{name} is this proxy's own address")
    return replace(url, proxy=proxy, proxy_reason=name)


def _is_among(proxy: Proxy, own: list[Address]) -> bool:
    return any(reaches(proxy.address, each) for each in own)


def _variable(environ: Mapping[str, str], name: str) -> tuple[str, str]:
    """Its name as it is spelt, and its value. Lower case wins, and an empty one is not set."""
    name = name if environ.get(name) else name.upper()
    return name, environ.get(name, "").strip()
