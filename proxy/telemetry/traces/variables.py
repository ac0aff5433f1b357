"""Reading the OTEL_* variables. As OpenTelemetry specifies, an empty or bad one counts as unset."""

import logging
import threading
from collections.abc import Collection, Mapping
from contextlib import suppress

log = logging.getLogger(__name__)


class Variables:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ

    def text(self, name: str) -> str:
        return self._environ.get(name, "").strip()

    def otlp_name(self, ending: str) -> str:
        """The variable for traces if that is set, or else the one that all signals share."""
        own = f"OTEL_EXPORTER_OTLP_TRACES_{ending}"
        return own if self.text(own) else f"OTEL_EXPORTER_OTLP_{ending}"

    def otlp(self, ending: str) -> str:
        return self.text(self.otlp_name(ending))

    def number(self, name: str, default: float, least: float) -> float:
        text = self.text(name)
        with suppress(ValueError):
            if least <= (number := float(text or default)) <= threading.TIMEOUT_MAX:
                return number
        _warn_of(name)
        return default

    def choice(self, name: str, default: str, choices: Collection[str]) -> str:
        if (text := self.text(name).lower() or default) in choices:
            return text
        _warn_of(name)
        return default


def _warn_of(name: str) -> None:
    log.warning("trace setting ignored", extra={"fields": {"variable": name}})
