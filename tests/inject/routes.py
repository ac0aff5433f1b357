"""Further routes on a rig's upstream."""

from proxy.engine.route import Route
from proxy.policy import settings


def route_on(rig, name="test", **policy):
    route = settings.Route(name, policy=settings.Policy(**policy))
    return Route(route, {"default": rig.upstream}, rig.registry)


def reload(rig, **policy):
    rig.route = route_on(rig, **policy)
    rig.registry.commit()
    return rig.route
