"""`rewrite_urls`: making Location and Link lead back through the proxy."""

import re
from urllib.parse import unquote_to_bytes

from proxy.message.forwarded import host_of, scheme_of
from proxy.message.headers import Headers, decode, encode
from proxy.message.heads import Request, Response
from proxy.policy.settings import Upstream
from proxy.policy.targets import is_root

_LINK_TARGET = re.compile(r'"(?:[^"\\]|\\.)*+"?|<([^<>]*+)>')  # quoted parameters are passed over
_ORIGIN = re.compile(r"(?:https?:)?//([^/?#]*)", re.IGNORECASE)
_ABSOLUTE = re.compile(r"//|[a-z][a-z0-9+.-]*:", re.IGNORECASE)


class UrlRewriter:
    def __init__(self, upstream: Upstream, preserves_host: bool) -> None:
        self._preserves_host = preserves_host
        origins, roots = [], []
        for url in upstream.urls:
            scheme, port = ("https", 443) if url.secure else ("http", 80)
            names = [url.authority]
            if upstream.host_header not in ("auto", "preserve", "rewrite"):
                names.append(upstream.host_header)
            origin = f"(?i:(?:{scheme}:)?//(?:{'|'.join(map(re.escape, names))}))(?::{port})?"
            origins.append(origin)
            roots.append(f"(?:({origin})|(?=/(?!/))){re.escape(url.base_path)}")
        self._root = re.compile(f"(?:{'|'.join(roots)})(?=[/?#]|$)")
        self._origin = re.compile(f"(?:{'|'.join(origins)})(?=[/?#]|$)")
        self._paths = {url.path or "/" for url in upstream.urls}
        pairs = (pair for url in upstream.urls for pair in url.query.split("&") if pair)
        self._secrets = set(map(_decoded, pairs))

    def rewrite(self, request: Request, response: Response) -> None:
        if "location" not in response.headers and "link" not in response.headers:
            return
        fields = response.headers.fields()
        for index, (name, value) in enumerate(fields):
            if name.lower() == b"location":
                url = self._without_secrets(decode(value), request)
                if not self._would_loop(url, request, response):
                    url = self._local(url, request)
                fields[index] = name, encode(url)
            elif name.lower() == b"link":
                links = _LINK_TARGET.sub(lambda each: self._link(each, request), decode(value))
                fields[index] = name, encode(links)
        response.headers = Headers.of(fields)

    def _link(self, part: re.Match[str], request: Request) -> str:
        if not part[1]:
            return part[0]
        return f"<{self._local(self._without_secrets(part[1], request), request)}>"

    def _without_secrets(self, url: str, request: Request) -> str:
        """An upstream echoes its URL's query, in any order and spelling. We add it again."""
        if not self._secrets:
            return url
        if _ABSOLUTE.match(url) and not (self._origin.match(url) or self._as_us(url, request)):
            return url
        rest, mark, fragment = url.partition("#")
        start, _, query = rest.partition("?")
        pairs = query.split("&")
        kept = [pair for pair in pairs if _decoded(pair) not in self._secrets]
        if kept == pairs:
            return url
        # With neither path nor query, a link would stand for the request's own query.
        return f"{start}{'?' if kept or not start else ''}{'&'.join(kept)}{mark}{fragment}"

    def _would_loop(self, url: str, request: Request, response: Response) -> bool:
        """A redirect that only adds or drops the URL's last slash would lead to this request."""
        if not 300 <= response.status < 400 or not is_root(request.target, request.path):
            return False
        origin = _ORIGIN.match(url)
        path, _, query = url[origin.end() if origin else 0 :].partition("?")
        if (path or "/") in self._paths or query != request.target[2:]:
            return False
        # Below a stripped prefix, an added slash does come through.
        return path + "/" in self._paths or (
            not request.mount and path.removesuffix("/") in self._paths
        )

    def _as_us(self, url: str, request: Request) -> re.Match[str] | None:
        """An upstream that is given the caller's Host takes that for its own name."""
        origin = _ORIGIN.match(url) if self._preserves_host else None
        return origin if origin and origin[1].lower() == (request.host or "").lower() else None

    def _local(self, url: str, request: Request) -> str:
        root = self._root.match(url)
        if root is None:
            if origin := self._as_us(url, request):
                path = url[origin.end() :]
                return origin[0] + (path if path.startswith("//") else self._local(path, request))
            return url
        path = (request.mount or "") + url[root.end() :]
        if not path.startswith("/"):
            path = "/" + path
        if root.lastindex is None or not request.host:
            return "/." + path if path.startswith("//") else path  # or it would name a host
        return f"{scheme_of(request)}://{host_of(request)}{path}"


def _decoded(pair: str) -> bytes:
    """A + in a key comes back as %2B from one server and as %20 from the next."""
    return unquote_to_bytes(encode(pair)).replace(b"+", b" ").removesuffix(b"=")
