"""Logins that belong to a connection and not to a request: NTLM, Negotiate and their kin.

The upstream takes all that follows on such a connection for that user's. So from the first such
header on, the caller's connection has an upstream connection of its own, which no pool ever gets.
"""

import re
from typing import Protocol

from proxy.message.headers import Headers

# Nego2 is Negotiate's extension. `Proxy-Authorization` never reaches an upstream.
LOGIN_NAME = rb"authorization(?=:[ \t]*+(?:ntlm|nego|kerberos))"
_LOGIN = re.compile(rb"\r\n%b:[ \t]*+" % LOGIN_NAME)
# NTLM's first message, in base 64. Any other token answers one challenge, or is guarded against
# replay, so a second copy would turn a 503 into a wrong password.
_GREETING = re.compile(rb"\S* +TlRMTVNTUAAB")


class Kept(Protocol):
    def abort(self) -> None: ...


class Login:
    """One caller connection's with one upstream. It holds the connection between attempts."""

    def __init__(self) -> None:
        self._kept: tuple[Kept, object] | None = None
        self._owner: object = None

    def keep(self, link: Kept, target: object) -> None:
        self.close()
        self._kept = link, target

    def take(self, upstream: object) -> tuple[Kept, object] | None:
        """The connection and its replica, unless a reload has replaced the upstream."""
        if upstream is not self._owner:
            self.close()
        kept, self._kept, self._owner = self._kept, None, upstream
        return kept

    def close(self) -> None:
        kept, self._kept = self._kept, None
        if kept is not None:
            kept[0].abort()


def logs_in(headers: Headers) -> bool:
    return _LOGIN.search(headers.packed.lower()) is not None


def works_once(headers: Headers) -> bool:
    logins = _LOGIN.finditer(headers.packed.lower())
    return any(not _GREETING.match(headers.packed, each.end()) for each in logins)


def greets(headers: Headers) -> bool:
    """Whether it opens a login, whose further steps need the same connection."""
    return logs_in(headers) and not works_once(headers)
