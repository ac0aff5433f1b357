"""Reads a policy file, applies flags and the environment, and checks the whole."""

import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace

from proxy.config import keys
from proxy.config.addresses import LISTEN, SERVER_NAME, is_loopback
from proxy.config.builders import Values, beside_policy
from proxy.config.credentials import adds_credentials
from proxy.config.document import Node, dotted, parse_document
from proxy.config.faults import Fault, Faults, PolicyError
from proxy.config.listeners import Listener, check_clashes, check_loops
from proxy.config.places import Place, Refused, Source
from proxy.config.proxies import with_proxies
from proxy.config.routes import RouteCompiler
from proxy.config.shapes import Scalar, inherit
from proxy.policy.settings import DEFAULT_NAME, MIB, Address, Settings

MAX_FILE_SIZE = 4 * MIB
DEFAULT_HOST_VARIABLE = "RETRY_PROXY_DEFAULT_HOST"

_DEFAULTS = Settings((), ())
_REPLACED_BY_FLAG = {"upstream": "url", "listen": "address"}  # the rest of the block stays


@dataclass(frozen=True)
class Overrides:
    """Values from flags or their variables, which beat the file's."""

    upstream: str | None = None
    listen: str | None = None
    admin: str | None = None


NO_OVERRIDES = Overrides()


def read_policy(path: str) -> bytes:
    try:
        with open(path, "rb") as file:
            data = file.read(MAX_FILE_SIZE + 1)
    except OSError as error:
        raise PolicyError([Fault(path, f"cannot read the policy: {error.strerror}")]) from None
    _check_size(data, path)
    return data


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
    source = Source(path, environ, Faults())
    _check_size(data or b"", path)
    document = parse_document(data or b"", path, source.faults)
    if document.value is None:
        if not (overrides.upstream or assumed_upstream):
            if data is None:
                raise PolicyError([Fault("no upstream", "give --upstream URL, or a policy file")])
            raise PolicyError([Fault(path, f"is empty; write {keys.FILE.example}", "", 1, 1)])
        document = Node({})
    _override(document, overrides, assumed_upstream, environ)
    root = Place(source, document)
    try:
        settings = _assemble(keys.FILE.read(root), root)
    except Refused:
        raise PolicyError(source.faults) from None
    if source.faults:
        raise PolicyError(source.faults)
    return settings


def parse_address(text: str, environ: Mapping[str, str] = os.environ) -> Address:
    """The value of `--admin`, read as `run` would."""
    address = _read_flag(LISTEN, "--admin", text, environ)
    assert isinstance(address, Address)
    return _with_host(address, _default_host(environ))


def _check_size(data: bytes, path: str) -> None:
    if len(data) > MAX_FILE_SIZE:
        raise PolicyError([Fault(path, "is over 4 MiB; move repeated keys into defaults")])


def _read_flag(shape: Scalar, flag: str, text: str, environ: Mapping[str, str]) -> object:
    source = Source(flag, environ, Faults())
    try:
        return shape.read(Place(source, Node(text, flag=flag)))
    except Refused:
        raise PolicyError(source.faults) from None


def _default_host(environ: Mapping[str, str]) -> str:
    text = environ.get(DEFAULT_HOST_VARIABLE) or _DEFAULTS.listen.host
    return str(_read_flag(SERVER_NAME, DEFAULT_HOST_VARIABLE, text, environ))


def _with_host(address: Address, host: str) -> Address:
    return address if address.host or address.socket_path else replace(address, host=host)


def _override(
    document: Node, overrides: Overrides, assumed_upstream: str | None, environ: Mapping[str, str]
) -> None:
    """Writes the flags into the document, so that they are checked like everything else."""
    entries = document.value
    if not isinstance(entries, dict):
        return
    given = asdict(overrides)
    if "upstream" not in entries or entries["upstream"][1].value is None:
        given["upstream"] = overrides.upstream or assumed_upstream
    for name, text in given.items():
        if not text:
            continue
        variable = f"RETRY_PROXY_{name.upper()}"
        key = node = Node(text, flag=variable if environ.get(variable) == text else f"--{name}")
        if (inner := _REPLACED_BY_FLAG.get(name)) and name in entries:
            file_key, block = entries[name]
            if isinstance(block.value, dict):
                key, node = file_key, replace(block, value={**block.value, inner: (node, node)})
        entries[name] = (key, node)


def _assemble(values: Values, root: Place) -> Settings:
    places = _upstream_places(root)
    written = dict(values.get("upstreams", ()))
    if "upstream" in values:
        written = {DEFAULT_NAME: values["upstream"], **written}
    upstreams = tuple(replace(upstream, name=name) for name, upstream in written.items())
    if not root["upstream"] and not root.faulty:
        if not places and not values.get("tcp"):
            root["upstream"].fault(f"is missing; write {keys.FILE.example}, or give --upstream")
        elif places and not values.get("routes"):
            root["upstreams"].fault("no route leads to these; add routes, or a top-level upstream")

    plain = ("trusted_proxies", "limits", "log", "shutdown", "deliveries")
    changes = {
        name: inherit(getattr(_DEFAULTS, name), values[name]) for name in plain if name in values
    }
    by_name = dict.fromkeys(places) | {each.name: each for each in upstreams}  # None if faulty
    routes = RouteCompiler(root, by_name, values.get("defaults")).compile(values.get("routes", []))
    settings = Settings(upstreams, routes, **changes)
    if store := settings.deliveries.store:
        deliveries = replace(settings.deliveries, store=beside_policy(store, root))
        settings = replace(settings, deliveries=deliveries)
    settings = _with_listeners(settings, values, root)
    tcp_places = [place for _, place in values.get("tcp", ())]
    return _with_addresses_checked(settings, places, tcp_places, root)


def _upstream_places(root: Place) -> dict[str, Place]:
    """Faulty upstreams too: a route that names one is not at fault itself."""
    names = root["upstreams"].node.value
    places = (
        {name.strip(): root["upstreams"][name] for name in names} if type(names) is dict else {}
    )
    if DEFAULT_NAME in places:
        places[DEFAULT_NAME].fault("is the name of the top-level upstream; move it there")
    return {DEFAULT_NAME: root["upstream"], **places} if root["upstream"] else places


def _with_listeners(settings: Settings, values: Values, root: Place) -> Settings:
    try:
        host = _default_host(root.source.environ)
    except PolicyError as error:
        root.source.faults.extend(error.faults)
        host = _DEFAULTS.listen.host
    written = values.get("listen", {})
    listen = written.get("address", replace(settings.listen, host=""))
    settings = replace(settings, listen_tls=written.get("tls"))
    admin = values.get("admin", True)
    if admin is True:
        admin = settings.admin and replace(settings.admin, host="")
    is_exposed = _with_host(listen, host) != listen and not is_loopback(host)
    if is_exposed and adds_credentials(settings) and not root["listen"].faulty:
        root["listen"].fault(
            f"names no host, so {DEFAULT_HOST_VARIABLE} would lend this policy's credentials to "
            f"anyone who can connect; write listen: 127.0.0.1:{listen.port}, "
            f'or "{_with_host(listen, host)}" if that is meant'
        )
    admin = _with_host(admin, host) if admin else None
    tcp = (replace(each, listen=_with_host(each.listen, host)) for each, _ in values.get("tcp", ()))
    return replace(settings, listen=_with_host(listen, host), admin=admin, tcp=tuple(tcp))


def _listeners(settings: Settings, tcp_places: list[Place], root: Place) -> list[Listener]:
    """Without those that are faulty, for which a default stands in."""
    listeners = []
    if settings.upstreams or not settings.tcp:  # or there is no HTTP to listen for
        listeners.append(Listener("listen", settings.listen, root["listen"]))
    if settings.admin:
        listeners.append(Listener("admin", settings.admin, root["admin"]))
    for service, place in zip(settings.tcp, tcp_places, strict=True):
        listeners.append(Listener(dotted(place["listen"].path), service.listen, place["listen"]))
    return [each for each in listeners if not each.place.faulty]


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
