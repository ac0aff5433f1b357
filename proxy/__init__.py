"""A sidecar HTTP proxy that hides transient faults without flooding the upstream."""

__version__ = "0.2.0"
