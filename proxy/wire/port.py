"""What all the callers' connections to the data port share, in either version of HTTP."""

import asyncio
from collections.abc import Callable

from proxy.engine.local import refusal_response
from proxy.engine.record import Unrouted
from proxy.message.heads import Request, Response
from proxy.message.quota import Quotas
from proxy.policy.admission import Refused
from proxy.wire.batching import batcher_of
from proxy.wire.net.channel import Channel
from proxy.wire.routing import RouteTable

CONTINUE_AFTER = 1.0  # a caller that expects a 100 then gets ours
LINGER = 10.0  # for a caller to read its last answer and close
KEEP_ALIVE = 3600.0  # longer than callers keep theirs, so that they never race our close
LAST_CALL = 0.5  # a request may be on its way over a connection that looks idle
TOO_MANY = 503, "The proxy has as many callers connected as limits.connections allows."
NO_ROOM = 503, "limits.buffer_memory has no room for a head of this size."

OnRefusal = Callable[[Unrouted], None]


class Port:
    def __init__(self, routes: RouteTable, quotas: Quotas, on_refusal: OnRefusal) -> None:
        self.loop = asyncio.get_running_loop()
        self.quotas = quotas
        self.batcher = batcher_of(self.loop)
        self.on_refusal = on_refusal
        self.connections: set[Channel] = set()
        self.streams = 0  # open, on all HTTP/2 connections
        self.draining = False  # callers are told to connect afresh
        self.routes = routes  # a reload replaces it, for requests from then on

    def refusal(self, refused: Refused, peer: str | None, request: Request | None) -> Response:
        """For a request that has reached no route."""
        self.on_refusal(Unrouted(refused.status, refused.detail, peer, request))
        return refusal_response(refused, self.routes.names_itself, request)
