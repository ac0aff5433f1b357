"""The addresses that the proxy listens on must differ, and no upstream may be one of them."""

from collections.abc import Iterable
from itertools import combinations
from typing import NamedTuple

from proxy.config.addresses import reaches
from proxy.config.places import Place
from proxy.policy.settings import Address


class OwnAddress(NamedTuple):
    key: str
    address: Address
    place: Place  # where it is written, or would be


def check_clashes(listeners: list[OwnAddress]) -> None:
    for first, second in combinations(listeners, 2):
        if _clash(first.address, second.address) or _clash(second.address, first.address):
            (second.place or first.place).report(
                f"{first.key} and {second.key} are both {first.address}; "
                "give one of them another port"
            )


def check_loops(targets: Iterable[Address], listeners: list[OwnAddress], place: Place) -> None:
    for target in targets:
        for key, own, _ in listeners:
            if reaches(target, own):
                means = f"{key} or --{key}" if key in ("listen", "admin") else key
                place.report(
                    f"is the proxy's own {key} address, {own}; "
                    f"name the service's address, or move the proxy with {means}"
                )


def _clash(one: Address, other: Address) -> bool:
    """A listener on every address takes the port from all of them. `::` is for both families."""
    everywhere = one.host == "::" or (one.host == "0.0.0.0" and ":" not in other.host)
    return reaches(one, other) or (everywhere and one.port == other.port != 0)
