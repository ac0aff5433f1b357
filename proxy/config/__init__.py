"""Turns a policy file into `Settings`, or into a list of everything that is wrong with it.

bytes -> document (YAML with positions) -> keys (each value checked) -> loader (keys together)
"""

from proxy.config.loader import (
    load_policy,
    parse_address,
    parse_admin,
    parse_policy,
    read_policy,
    read_recipe,
)
from proxy.config.mistakes import Mistake, PolicyError
from proxy.config.overrides import Overrides

__all__ = [
    "Mistake",
    "Overrides",
    "PolicyError",
    "load_policy",
    "parse_address",
    "parse_admin",
    "parse_policy",
    "read_policy",
    "read_recipe",
]
