"""Who sends the deliveries that are stored under one route's name."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

from proxy.deliveries.sending import Sending
from proxy.deliveries.to_endpoint import ToEndpoint
from proxy.deliveries.to_route import ToRoute
from proxy.engine.route import Route
from proxy.message.quota import Quotas
from proxy.policy.settings import ENDPOINTS_ROUTE, NOTIFY_ROUTE, Deliver, Endpoints
from proxy.store.records import Claimed, Endpoint
from proxy.store.store import Store
from proxy.wire.url_client import UrlClient


@dataclass(frozen=True, slots=True)
class Sender:
    settings: Deliver  # if these are `Endpoints`, each lane has a `Pace` in place of a route's gate
    begin: Callable[[Claimed], Sending | None]  # None if its endpoint has been deleted


def route_senders(store: Store, routes: Iterable[Route]) -> dict[str, Sender]:
    return {
        route.name: Sender(route.policy.deliver, partial(ToRoute, store, route))
        for route in routes
        if route.policy.deliver
    }


def endpoint_senders(store: Store, settings: Endpoints, quotas: Quotas) -> dict[str, Sender]:
    strangers = UrlClient(settings, quotas, guarded=True)

    def to_customer(claimed: Claimed) -> Sending | None:
        endpoint = claimed.endpoint
        return ToEndpoint(store, strangers, claimed, endpoint) if endpoint else None

    senders = {ENDPOINTS_ROUTE: Sender(settings, to_customer)}
    if settings.notify is not None:
        own, app = UrlClient(settings, quotas, guarded=False), Endpoint("", settings.notify)
        to_app = partial(ToEndpoint, store, own, endpoint=app, more_keys=settings.sign_with)
        senders[NOTIFY_ROUTE] = Sender(settings, to_app)
    return senders
