"""Request targets: the path that routes see, and what may be cut from or put before one."""

import re
from string import ascii_letters, digits
from urllib.parse import quote

from proxy.policy.settings import Url

_UNRESERVED = frozenset(ascii_letters + digits + "-._~")
_ESCAPE = re.compile(r"%[0-9A-Fa-f]{2}")
_NOT_ASCII = re.compile(r"[^\x00-\x7f]+")
# Some servers take these for the end of a segment before they resolve dots.
_LAX_SEPARATOR = re.compile(r"[/\\#]|%2F|%5C")


def match_path(target: str) -> str:
    """The path of `target`, with dot segments resolved and one spelling for every escape."""
    path = target.partition("?")[0] if "?" in target else target
    if "%" in path or not path.isascii():
        path = _respell(path)
    return _resolve_dots(path) if "/." in path else path


def strip_prefix(target: str, prefix: str) -> str | None:
    """`target` without the segments of `prefix`, or None if its dot segments reach into them."""
    prefix = prefix.rstrip("/")
    if not prefix:
        return target
    path, mark, query = target.partition("?")
    length = prefix.count("/") + 1
    segments = path.split("/", length)
    if _respell("/".join(segments[:length])) != prefix:
        return None
    rest = "/" + "".join(segments[length:])
    return None if leaves_base(rest) else rest + mark + query


def is_root(target: str, path: str) -> bool:
    """Whether a request asks for the upstream's URL itself. `path` is the one that routes saw.

    Both `/orders` and `/orders/` leave the target `/` once the prefix is off. In the second the
    slash is the caller's own, so it goes on.
    """
    return target[:2] in ("/", "/?") and (path == "/" or not path.endswith("/"))


def target_at(url: Url, target: str, path: str) -> str:
    """What `url` is asked for. The URL's query comes before the caller's."""
    if target == "*":
        return target
    target = (url.path or "/") + target[1:] if is_root(target, path) else url.base_path + target
    if not url.query:
        return target
    target, mark, fragment = target.partition("#")
    target, _, query = target.partition("?")
    return f"{target}?{url.query}{query and '&'}{query}{mark}{fragment}"


def leaves_base(target: str) -> bool:
    """Whether `target` climbs above its root, as a strict server or a lax one would read it."""
    if ".." not in target and "%" not in target:
        return False
    path = _respell(target.partition("?")[0])
    if ".." not in path:
        return False
    return _climbs(path.split("/")) or _climbs(_LAX_SEPARATOR.split(path))


def _climbs(segments: list[str]) -> bool:
    depth = 0
    for segment in segments:
        name = segment.partition(";")[0]  # servlet containers read `..;x` as `..`
        if name == "..":
            depth -= 1
            if depth < 0:
                return True
        elif name not in ("", "."):  # a server that merges slashes gains no depth from `//`
            depth += 1
    return False


def _respell(path: str) -> str:
    if not path.isascii():
        path = _NOT_ASCII.sub(lambda run: quote(run[0], errors="surrogateescape"), path)
    return _ESCAPE.sub(_respell_escape, path) if "%" in path else path


def _respell_escape(escape: re.Match[str]) -> str:
    character = chr(int(escape[0][1:], 16))
    return character if character in _UNRESERVED else escape[0].upper()


def _resolve_dots(path: str) -> str:
    """RFC 3986, section 5.2.4."""
    segments = path.split("/")[1:]
    kept: list[str] = []
    for segment in segments:
        if segment == "..":
            del kept[-1:]
        elif segment != ".":
            kept.append(segment)
    if segments[-1] in (".", ".."):
        kept.append("")
    return "/" + "/".join(kept)
