"""Flags and their variables, which beat the file."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from proxy.config.mistakes import Mistake, PolicyError, suggest
from proxy.config.nodes import Node
from proxy.config.shapes import OFF

# A URL has a colon before any =.
_NAMED = re.compile(r"([^=:]+)=(.*)", re.DOTALL)
_BEFORE_A_NAME = re.compile(r"[\s,]+(?=[^=:\s,]+=(?:https?|unix):)", re.IGNORECASE)

_Entries = dict[str, tuple[Node, Node]]


@dataclass(frozen=True)
class Overrides:
    upstream: str | None = None
    listen: str | None = None
    admin: str | None = None
    named: tuple[tuple[str, str], ...] = ()  # the URLs of services and further upstreams

    def with_upstreams(self, texts: Iterable[str], own_name: str | None = None) -> "Overrides":
        """Each is `URL` or `NAME=URL`, or several. `own_name` stands for the top-level upstream."""
        upstream, named = self.upstream, dict(self.named)
        for text in (part.strip() for each in texts for part in _BEFORE_A_NAME.split(each)):
            found = _NAMED.fullmatch(text)
            if found and found[1] != own_name:
                named[found[1].strip()] = found[2]
            elif text:
                upstream = found[2] if found else text
        return replace(self, upstream=upstream, named=tuple(named.items()))


NO_OVERRIDES = Overrides()


def override(
    document: Node, overrides: Overrides, assumed_upstream: str | None, environ: Mapping[str, str]
) -> None:
    """Writes the flags into the document, so that they are checked like everything else."""
    entries = document.value
    if not isinstance(entries, dict):
        return

    def node_for(name: str, text: str) -> Node:
        variable = f"RETRY_PROXY_{name.upper()}"
        is_variable = variable in environ and text in environ[variable]
        return Node(text, flag=variable if is_variable else f"--{name}")

    upstream = overrides.upstream
    written = {name for name, (_, node) in entries.items() if node.value}
    if "upstream" not in written and ("routes" in written or "services" not in written):
        upstream = upstream or assumed_upstream
    given = ("upstream", upstream, "url"), ("listen", overrides.listen, "address")
    for name, text, inner in (*given, ("admin", overrides.admin, None)):
        if text:
            _put(entries, name, inner, node_for(name, text))
    if fleet := environ.get("RETRY_PROXY_FLEET", "").strip():
        _put(entries, "fleet", None if fleet.lower() in OFF else "url", node_for("fleet", fleet))
    for name, url in overrides.named:
        _redirect(entries, name, node_for("upstream", url))


def _put(entries: _Entries, name: str, inner: str | None, node: Node) -> None:
    """In a block it replaces only the key `inner`."""
    key, block = entries.get(name, (node, node))
    if inner and isinstance(block.value, dict):
        entries[name] = key, replace(block, value={**block.value, inner: (node, node)})
    else:
        entries[name] = node, node


def _redirect(entries: _Entries, name: str, url: Node) -> None:
    known: list[str] = []
    for home in ("services", "upstreams"):
        if home in entries and isinstance(names := entries[home][1].value, dict):
            if name in names:
                _put(names, name, "url", url)
                return
            known += names
    fix = suggest(name, known) if known else "give the URL alone"
    message = f"the name before = is not that of a service or an upstream; {fix}"
    raise PolicyError([Mistake(url.flag or "", message)])
