"""Turns a policy file into `Settings`, or into a list of everything that is wrong with it.

bytes -> document (YAML with positions) -> keys (each value checked) -> loader (keys together)
"""

from proxy.config.faults import Fault, PolicyError
from proxy.config.loader import Overrides, load_policy, parse_address, parse_policy, read_policy

__all__ = [
    "Fault",
    "Overrides",
    "PolicyError",
    "load_policy",
    "parse_address",
    "parse_policy",
    "read_policy",
]
