"""`rewrite_urls`: making Location and Link lead back through the proxy."""

import re

from proxy.engine.message import Request, Response, decode, encode
from proxy.policy.settings import Upstream

_LINK_TARGET = re.compile(r'"(?:[^"\\]|\\.)*+"|<([^<>]*+)>')  # quoted parameters are passed over
_ORIGIN = re.compile(r"(?:https?:)?//([^/?#]*)", re.IGNORECASE)


class LinkRewriter:
    def __init__(self, upstream: Upstream, preserves_host: bool) -> None:
        self._preserves_host = preserves_host
        roots = []
        for url in upstream.urls:
            scheme, port = ("https", 443) if url.secure else ("http", 80)
            names = [url.authority]
            if upstream.host_header not in ("auto", "preserve", "rewrite"):
                names.append(upstream.host_header)
            origin = f"(?i:(?:{scheme}:)?//(?:{'|'.join(map(re.escape, names))}))(?::{port})?"
            roots.append(f"(?:({origin})|(?=/(?!/))){re.escape(url.base_path)}")
        self._root = re.compile(f"(?:{'|'.join(roots)})(?=[/?#]|$)")

    def rewrite(self, request: Request, response: Response) -> None:
        for index, (name, value) in enumerate(response.fields):
            if name.lower() == b"location":
                response.fields[index] = name, encode(self._local(decode(value), request))
            elif name.lower() == b"link":
                links = _LINK_TARGET.sub(
                    lambda each: f"<{self._local(each[1], request)}>" if each[1] else each[0],
                    decode(value),
                )
                response.fields[index] = name, encode(links)

    def _local(self, url: str, request: Request) -> str:
        root = self._root.match(url)
        if root is None:
            # An upstream that is given the caller's Host takes that for its own name.
            origin = _ORIGIN.match(url) if self._preserves_host else None
            if origin and origin[1].lower() == (request.host or "").lower():
                path = url[origin.end() :]
                return origin[0] + (path if path.startswith("//") else self._local(path, request))
            return url
        path = request.mount + url[root.end() :]
        if not path.startswith("/"):
            path = "/" + path
        if root.lastindex is None or not request.host:
            return "/." + path if path.startswith("//") else path  # or it would name a host
        scheme, host = "http", request.host
        if request.forwarded:
            scheme = request.headers.get("x-forwarded-proto", scheme).partition(",")[0].strip()
            host = request.headers.get("x-forwarded-host", host).partition(",")[0].strip()
        return f"{scheme}://{host}{path}"
