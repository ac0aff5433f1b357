"""The settings under which a fault of `inject` would be a stored delivery's last."""

import time

from proxy.config.builders import Values
from proxy.config.places import Place
from proxy.message.headers import Headers
from proxy.policy.settings import Policy
from proxy.policy.signals import retry_after


def check_inject(policy: Policy, changes: Values, place: Place) -> None:
    """A mistake is reported where the second of two clashing keys is written."""
    inject, deliver = policy.inject, policy.deliver
    if inject is None or deliver is None or not changes.keys() & {"inject", "deliver"}:
        return
    if inject.status in deliver.give_up_on:
        cause, fix = f"inject.status {inject.status} is in deliver.give_up_on", "another status"
    elif (retry_after(Headers.of(inject.headers).all, time.time()) or 0) >= deliver.lifetime:
        cause, fix = "the wait in inject.headers outlasts deliver.for", "a shorter wait"
    else:
        return
    place["inject" if "inject" in changes else "deliver"].report(
        f"{cause}, so real deliveries would become dead letters; fake {fix}"
    )
