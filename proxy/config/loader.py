"""Reads a policy file, applies flags and the environment, and checks the whole."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from proxy.config import keys, recipes
from proxy.config.addresses import ADMIN, LISTEN, SERVER_NAME, is_loopback
from proxy.config.builders import Values
from proxy.config.credentials import adds_credentials
from proxy.config.deliveries import finish_deliveries
from proxy.config.listeners import OwnAddress, check_clashes, check_loops
from proxy.config.mistakes import Invalid, Mistake, Mistakes, PolicyError
from proxy.config.nodes import MAX_FILE_SIZE, Node, dotted
from proxy.config.overrides import NO_OVERRIDES, Overrides, override
from proxy.config.places import Place, Source, Unusable
from proxy.config.proxies import with_proxies
from proxy.config.routes import RouteCompiler
from proxy.config.services import ServiceReader
from proxy.config.shapes import Scalar, inherit
from proxy.policy.settings import DEFAULT_NAME, Address, Settings

DEFAULT_HOST_VARIABLE = "RETRY_PROXY_DEFAULT_HOST"

_DEFAULTS = Settings((), ())


def read_policy(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_SIZE + 1)
    except OSError as error:
        raise PolicyError([Mistake(path, f"cannot read the policy: {error.strerror}")]) from None
    _check_size(data, path)
    return data


def read_recipe(name: str) -> bytes:
    try:
        return recipes.find(name).read_bytes()
    except Invalid as problem:
        raise PolicyError([Mistake("--recipe", f"{name!r} {problem}")]) from None


def load_policy(
    path: str | None,
    overrides: Overrides = NO_OVERRIDES,
    environ: Mapping[str, str] = os.environ,
    *,
    assumed_upstream: str | None = None,
) -> Settings:
    data = None if path is None else read_policy(path)
    return parse_policy(data, path or "", overrides, environ, assumed_upstream=assumed_upstream)


def parse_policy(
    data: bytes | None,
    path: str = "policy.yaml",
    overrides: Overrides = NO_OVERRIDES,
    environ: Mapping[str, str] = os.environ,
    *,
    assumed_upstream: str | None = None,
) -> Settings:
    """`data` is None without a file. `assumed_upstream` serves where no top-level one is named."""
    source = Source(path, environ, Mistakes())
    _check_size(data or b"", path)
    document = Node(None) if data is None else source.parse(data)
    if document.value is None:
        if not (overrides.upstream or assumed_upstream):
            if data is None:
                fix = "give --upstream URL, --recipe NAME, or a policy file"
                raise PolicyError([Mistake("no upstream", fix)])
            raise PolicyError([Mistake(path, f"is empty; write {keys.FILE.example}", "", 1, 1)])
        document = Node({})
    override(document, overrides, assumed_upstream, environ)
    root = Place(source, document)
    try:
        settings = _assemble(keys.FILE.read(root), root)
    except Unusable:
        raise PolicyError(source.mistakes) from None
    if source.mistakes:
        raise PolicyError(source.mistakes)
    return settings


def parse_address(text: str, flag: str, environ: Mapping[str, str] = os.environ) -> Address:
    """An address to listen on, given by `flag`."""
    return _with_host(_read_flag(LISTEN, flag, text, environ), _default_host(environ))


def parse_admin(text: str, environ: Mapping[str, str] = os.environ) -> Address | None:
    """The value of `--admin`, read as `run` would."""
    return _admin_address(_read_flag(ADMIN, "--admin", text, environ), _default_host(environ))


def _check_size(data: bytes, path: str) -> None:
    if len(data) > MAX_FILE_SIZE:
        raise PolicyError([Mistake(path, "is over 4 MiB; move repeated keys into defaults")])


def _read_flag(shape: Scalar, flag: str, text: str, environ: Mapping[str, str]) -> Any:
    source = Source(flag, environ, Mistakes())
    try:
        return shape.read(Place(source, Node(text, flag=flag)))
    except Unusable:
        raise PolicyError(source.mistakes) from None


def _default_host(environ: Mapping[str, str]) -> str:
    text = environ.get(DEFAULT_HOST_VARIABLE) or _DEFAULTS.listen.host
    return str(_read_flag(SERVER_NAME, DEFAULT_HOST_VARIABLE, text, environ))


def _with_host(address: Address, host: str) -> Address:
    return address if address.host or address.socket_path else replace(address, host=host)


def _admin_address(written: Address | bool, host: str) -> Address | None:
    if isinstance(written, Address):
        return _with_host(written, host)
    return _DEFAULTS.admin and replace(_DEFAULTS.admin, host=host) if written else None


def _assemble(values: Values, root: Place) -> Settings:
    places, reader = _places_by_name(root), ServiceReader()
    written = dict(values.get("upstreams", ()))
    if "upstream" in values:
        written = {DEFAULT_NAME: values["upstream"], **written}
    services = reader.read(values.get("services", ()))
    for service in services:
        for name, (upstream, place) in service.upstreams.items():
            if name != service.name and name in places:
                places[name].report(f"is a name in the service {service.name}; choose another")
            written[name], places[name] = upstream, place
    upstreams = tuple(replace(upstream, name=name) for name, upstream in written.items())
    if not root["upstream"] and not root.source.mistakes:
        _check_leads_somewhere(values, bool(places), root)

    plain = ("trusted_proxies", "limits", "log", "shutdown", "deliveries", "fleet")
    changes = {
        name: inherit(getattr(_DEFAULTS, name), values[name]) for name in plain if name in values
    }
    by_name = dict.fromkeys(places) | {each.name: each for each in upstreams}  # None if unusable
    routes = RouteCompiler(root, by_name).compile(services, values)
    settings = Settings(upstreams, routes, recipe_files=tuple(reader.files.items()), **changes)
    settings = finish_deliveries(_with_listeners(settings, values, root), root)
    tcp_places = [place for _, place in values.get("tcp", ())]
    return _with_addresses_checked(settings, places, tcp_places, root)


def _check_leads_somewhere(values: Values, has_upstreams: bool, root: Place) -> None:
    """For a policy with no top-level upstream."""
    if values.get("routes") and has_upstreams:
        return
    if values.get("services"):
        if root["defaults"].node.value:
            root["defaults"].report(
                "has no effect, as services do not inherit it; move it into each"
            )
    elif has_upstreams:
        root["upstreams"].report("no route leads to these; add routes, or a top-level upstream")
    elif not values.get("tcp") and not _sends_events(values):
        root["upstream"].report(f"is missing; write {keys.FILE.example}, or give --upstream")


def _sends_events(values: Values) -> bool:
    return bool(
        inherit(_DEFAULTS.deliveries, values.get("deliveries", _DEFAULTS.deliveries)).endpoints
    )


def _places_by_name(root: Place) -> dict[str, Place]:
    """Of upstreams and services, even those with a mistake: a route may rightly name one."""
    places: dict[str, Place] = {}
    for home in (root["upstreams"], root["services"]):
        for name in home.node.value if isinstance(home.node.value, dict) else ():
            if name.strip() == DEFAULT_NAME:
                home[name].report("is the name of the top-level upstream; move it there")
            elif name.strip() in places:
                home[name].report("is the name of one of upstreams too; choose another")
            places[name.strip()] = home[name]
    return {DEFAULT_NAME: root["upstream"], **places} if root["upstream"] else places


def _with_listeners(settings: Settings, values: Values, root: Place) -> Settings:
    try:
        host = _default_host(root.source.environ)
    except PolicyError as error:
        root.source.mistakes.extend(error.mistakes)
        host = _DEFAULTS.listen.host
    written = values.get("listen", {})
    listen = written.get("address", replace(settings.listen, host=""))
    settings = replace(settings, listen_tls=written.get("tls"))
    is_exposed = _with_host(listen, host) != listen and not is_loopback(host)
    if is_exposed and adds_credentials(settings) and not root["listen"].has_mistake:
        root["listen"].report(
            f"names no host, so {DEFAULT_HOST_VARIABLE} would lend this policy's credentials to "
            f"anyone who can connect; write listen: 127.0.0.1:{listen.port}, "
            f'or "{_with_host(listen, host)}" if that is meant'
        )
    admin = _admin_address(values.get("admin", True), host)
    tcp = (replace(each, listen=_with_host(each.listen, host)) for each, _ in values.get("tcp", ()))
    return replace(settings, listen=_with_host(listen, host), admin=admin, tcp=tuple(tcp))


def _listeners(settings: Settings, tcp_places: list[Place], root: Place) -> list[OwnAddress]:
    """Without those that have a mistake, for which a default stands in."""
    listeners = []
    if settings.upstreams or not (settings.tcp or settings.deliveries.endpoints):
        listeners.append(OwnAddress("listen", settings.listen, root["listen"]))
    if settings.admin:
        listeners.append(OwnAddress("admin", settings.admin, root["admin"]))
    for service, place in zip(settings.tcp, tcp_places, strict=True):
        listeners.append(OwnAddress(dotted(place["listen"].path), service.listen, place["listen"]))
    return [each for each in listeners if not each.place.has_mistake]


def _with_addresses_checked(
    settings: Settings, places: dict[str, Place], tcp_places: list[Place], root: Place
) -> Settings:
    listeners = _listeners(settings, tcp_places, root)
    check_clashes(listeners)
    for service, place in zip(settings.tcp, tcp_places, strict=True):
        check_loops([service.upstream.address], listeners, place["upstream"])
    upstreams, own = [], [each.address for each in listeners]
    for upstream in settings.upstreams:
        place = places[upstream.name]
        check_loops((url.address for url in upstream.urls), listeners, place["url"] or place)
        upstreams.append(with_proxies(upstream, own, place))
    return replace(settings, upstreams=tuple(upstreams))
