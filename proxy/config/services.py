"""Services: each mounts a recipe, and becomes ordinary upstreams and routes."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

from proxy.config import keys, recipes
from proxy.config.builders import Values, as_written, beside_policy, build_upstream
from proxy.config.http_values import PREFIX
from proxy.config.mistakes import Invalid
from proxy.config.nodes import MAX_FILE_SIZE, Node
from proxy.config.places import Place, Unusable
from proxy.config.shapes import Block, Key, Patch
from proxy.policy.settings import DEFAULT_NAME, Match, Upstream, UpstreamFallback

# The other keys of a policy file are about the process, and so are the mounting policy's.
_RECIPE = Block(
    {
        "upstream": Key(replace(keys.UPSTREAM, build=as_written), ""),
        **{name: keys.FILE.keys[name] for name in ("upstreams", "defaults", "routes")},
    },
    build=as_written,
    example=keys.FILE.example,
)
_UPSTREAM_FIELDS = {key.field or name for name, key in keys.UPSTREAM.keys.items()}

Written = tuple[Values, Place]


@dataclass
class MountedService:
    """The names of a recipe's upstreams are the whole policy's by now."""

    name: str
    place: Place
    mount: Match
    upstreams: dict[str, tuple[Upstream, Place]] = field(default_factory=dict)
    defaults: list[Written] = field(default_factory=list)  # the recipe's, and then its own
    routes: list[Written] = field(default_factory=list)


class ServiceReader:
    def __init__(self) -> None:
        self.files: dict[str, bytes] = {}  # those that are named by their path
        self._size = 0

    def read(self, written: tuple[tuple[str, Written], ...]) -> list[MountedService]:
        """In the order of matching: the narrower mounts come first."""
        services = []
        for name, (values, place) in written:
            if not place.has_mistake:
                with suppress(Unusable):
                    services.append(self._service(name, values, place))
        return sorted(services, key=lambda each: _width(each.mount))

    def _service(self, name: str, values: Values, place: Place) -> MountedService:
        service = MountedService(name, place, _mount(name, values, place))
        upstream = {key: value for key, value in values.items() if key in _UPSTREAM_FIELDS}
        if "recipe" in values:
            root = self._open(values["recipe"], place)
            recipe = _RECIPE.read(root)
            if root.has_mistake:
                raise Unusable
            upstream = recipe.get("upstream", {}) | upstream
            _take_recipe(service, recipe, root)
        service.upstreams[name] = build_upstream(upstream, place), place
        if patch := values.get("defaults"):
            service.defaults.append((patch.changes, place["defaults"]))
            _keep_off(patch, service.routes)
        return service

    def _open(self, recipe: str, service: Place) -> Place:
        place, is_path = service["recipe"], recipes.is_path(recipe)
        try:
            path = beside_policy(recipe, place) if is_path else str(recipes.find(recipe))
            with open(path, "rb") as file:
                data = file.read(MAX_FILE_SIZE + 1)
        except Invalid as problem:
            place.refuse(f"{place.quote(recipe)} {problem}, or give a path like ./mine.yaml")
        except OSError as error:
            place.refuse(
                f"{place.quote(recipe)} cannot be read: {error.strerror}; "
                "a relative path starts at the policy file's folder"
            )
        self._size += len(data)
        if self._size > MAX_FILE_SIZE:
            place.refuse("takes the recipes past 4 MiB in all; use fewer or smaller ones")
        source = replace(place.source, file=path if is_path else f"recipe {recipe}")
        document = source.parse(data)
        if document.value is None:
            place.refuse(f"{place.quote(recipe)} is empty; write {keys.FILE.example} in it")
        if is_path:
            self.files[path] = data
        if isinstance(entries := document.value, dict):
            if "services" in entries:
                place.refuse("has services of its own; move them into this policy")
            document.value = _mounted_part(entries, service)
        return Place(source, document)


def _mounted_part(
    entries: dict[str, tuple[Node, Node]], service: Place
) -> dict[str, tuple[Node, Node]]:
    """What the service replaces is not even read, so its variables and files need not exist."""
    kept = {x: y for x, y in entries.items() if x in _RECIPE.keys or x not in keys.FILE.keys}
    if "upstream" in kept:
        key, block = kept["upstream"]
        if isinstance(block.value, dict):
            rest = {x: y for x, y in block.value.items() if not service[x]}
            kept["upstream"] = key, replace(block, value=rest)
        elif service["url"]:
            del kept["upstream"]
    return kept


def _mount(name: str, values: Values, place: Place) -> Match:
    hosts, prefix = values.get("hosts", ()), values.get("prefix", "")
    if not (hosts or prefix):
        try:
            prefix = PREFIX.parse(f"/{name}")
        except Invalid:
            place.refuse("has a name that makes no path; rename it, or add prefix")
    return Match(mount=prefix.rstrip("/"), hosts=hosts)


def _width(mount: Match) -> tuple[bool, bool, int]:
    return not mount.hosts, any(host.startswith("*") for host in mount.hosts), -len(mount.mount)


def _take_recipe(service: MountedService, recipe: Values, root: Place) -> None:
    def in_full(name: str) -> str:
        return service.name if name == DEFAULT_NAME else f"{service.name}/{name}"

    def renamed(values: Values) -> Values:
        changes: Values = {"upstream": in_full(values["upstream"])} if "upstream" in values else {}
        if isinstance(fallback := values.get("fallback"), UpstreamFallback):
            changes["fallback"] = replace(fallback, names=tuple(map(in_full, fallback.names)))
        return values | changes

    for name, upstream in recipe.get("upstreams", ()):
        service.upstreams[in_full(name)] = upstream, root["upstreams"][name]
    if patch := recipe.get("defaults"):
        service.defaults.append((renamed(patch.changes), root["defaults"]))
    service.routes = [(renamed(values), place) for values, place in recipe.get("routes", ())]


def _keep_off(defaults: Patch, routes: list[Written]) -> None:
    """Any key in a block switches it on again, which a recipe's route must not do to a user."""
    for name, key in keys.POLICY.keys.items():
        if isinstance(key.shape, Block) and defaults.changes.get(name, key) is key.shape.off:
            for values, _ in routes:
                values.pop(name, None)
