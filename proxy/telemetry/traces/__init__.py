"""Traces, if the environment asks for them. OpenTelemetry is imported only then.

    tracer (ids and sampling) -> spans (from the record) -> exporter (a thread) -> encoding

The SDK gives the sampler, the resource and the limits. Its own spans, with their locks and checks,
and its encoder of them would cost six times the rest of a request.
"""

import logging
from collections.abc import Mapping
from typing import TYPE_CHECKING

from proxy.telemetry.traces.variables import Variables

if TYPE_CHECKING:
    from proxy.telemetry.traces.tracer import Tracer

log = logging.getLogger(__name__)


def tracer_for(environ: Mapping[str, str]) -> "Tracer | None":
    """A fault in the set-up costs the traces and a warning, and never the traffic."""
    variables = Variables(environ)
    exporter = variables.text("OTEL_TRACES_EXPORTER").lower()
    disabled = variables.text("OTEL_SDK_DISABLED").lower() == "true"
    if disabled or exporter == "none" or not (exporter or variables.otlp("ENDPOINT")):
        return None
    if exporter and "otlp" not in map(str.strip, exporter.split(",")):
        reason = "OTEL_TRACES_EXPORTER must be otlp or none"
    elif variables.otlp("PROTOCOL") not in ("", "http/protobuf"):
        reason = "OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf, which is usually on port 4318"
    else:
        try:
            from proxy.telemetry.traces.tracer import Tracer

            return Tracer(variables)
        except ImportError:
            reason = "OpenTelemetry is not installed; install retry-proxy[otel]"
        except ValueError:
            reason = "one of the OTEL_* variables has a value that OpenTelemetry refuses"
    log.warning("traces are off", extra={"fields": {"reason": reason}})
    return None
