"""Where spans leave the process, as OTLP over HTTP. Only its own thread waits for the collector."""

import gzip
import logging
import random
import threading
import time
import zlib
from collections import deque
from collections.abc import Callable, Sequence

import requests
from opentelemetry.util.re import parse_env_headers

from proxy import __version__
from proxy.policy.signals import NAME, retry_after
from proxy.telemetry.traces.encoding import Encoder
from proxy.telemetry.traces.spans import Span
from proxy.telemetry.traces.variables import Variables

log = logging.getLogger(__name__)

RETRIED_STATUSES = (429, 502, 503, 504)  # as OTLP specifies
FIRST_BACKOFF = 1.0
MOST_ATTEMPTS = 6
COMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    "none": bytes,
    "gzip": lambda body: gzip.compress(body, 6),
    "deflate": zlib.compress,
}


class Exporter:
    """Sends a batch when that is full, when its delay has passed, and at the end."""

    def __init__(self, variables: Variables, encoder: Encoder) -> None:
        self._encoder = encoder
        self._collector = Collector(variables)
        self._delay = variables.number("OTEL_BSP_SCHEDULE_DELAY", 5000, least=0) / 1000
        self._most_queued = int(variables.number("OTEL_BSP_MAX_QUEUE_SIZE", 2048, least=1))
        batch_size = int(variables.number("OTEL_BSP_MAX_EXPORT_BATCH_SIZE", 512, least=1))
        self._batch_size = min(batch_size, self._most_queued)
        self._send_at = self._batch_size if self._delay else 1
        self._queue: deque[Span] = deque()
        self._overflowed = self._reported = 0  # each is written by one thread only
        self._work = threading.Event()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, name="spans", daemon=True)
        self._thread.start()

    def add(self, spans: Sequence[Span]) -> None:
        """A request's spans are queued or dropped together."""
        if len(self._queue) >= self._most_queued:
            self._overflowed += len(spans)
            return
        self._queue.extend(spans)
        if len(self._queue) >= self._send_at and not self._work.is_set():
            self._work.set()

    def close(self, patience: float) -> None:
        self._closing.set()
        self._work.set()
        self._thread.join(patience)

    def _run(self) -> None:
        closing = False
        while not closing:
            woken = self._work.wait(self._delay or None)
            self._work.clear()
            closing = self._closing.is_set()
            while len(self._queue) >= self._batch_size:
                self._send_batch()
            while self._queue and (closing or not self._delay):
                self._send_batch()
            if self._queue and not woken:
                self._send_batch()
        self._collector.close()

    def _send_batch(self) -> None:
        batch = [self._queue.popleft() for _ in range(min(len(self._queue), self._batch_size))]
        try:
            failure = self._collector.send(self._encoder.encode(batch), self._closing)
        except Exception as error:  # such as a missing certificate. Its text may quote a header.
            failure = type(error).__name__
        if failure:
            fields = {"count": len(batch), "reason": "collector", "error": failure}
            log.warning("spans dropped", extra={"fields": fields})
        if count := self._overflowed - self._reported:
            self._reported += count
            log.warning("spans dropped", extra={"fields": {"count": count, "reason": "queue"}})


class Collector:
    def __init__(self, variables: Variables) -> None:
        base = variables.text("OTEL_EXPORTER_OTLP_ENDPOINT") or "http://localhost:4318"
        own = variables.text("OTEL_EXPORTER_OTLP_TRACES_ENDPOINT")
        self._url = own or f"{base.removesuffix('/')}/v1/traces"
        # In seconds, as Python's SDK takes it, though the specification says milliseconds.
        self._timeout = variables.number(variables.otlp_name("TIMEOUT"), 10, least=0.001)
        compression = variables.choice(variables.otlp_name("COMPRESSION"), "none", COMPRESSORS)
        self._compress = COMPRESSORS[compression]
        # Given with each request, since REQUESTS_CA_BUNDLE would beat the session's.
        self._trusted = variables.otlp("CERTIFICATE") or True
        self._session = session = requests.Session()
        session.headers["Content-Type"] = "application/x-protobuf"
        session.headers["User-Agent"] = f"{NAME}/{__version__}"
        if compression != "none":
            session.headers["Content-Encoding"] = compression
        session.headers.update(parse_env_headers(variables.otlp("HEADERS"), liberal=True))
        if certificate := variables.otlp("CLIENT_CERTIFICATE"):
            session.cert = certificate, variables.otlp("CLIENT_KEY") or certificate

    def send(self, body: bytes, closing: threading.Event) -> str | None:
        """Gives the last failure, unless it worked. Once `closing` is set, no retry waits."""
        body, deadline = self._compress(body), time.monotonic() + self._timeout
        left = self._timeout
        for attempt in range(1, MOST_ATTEMPTS + 1):
            wait = FIRST_BACKOFF * 2 ** (attempt - 1) * random.uniform(0.8, 1.2)
            try:
                answer = self._post(body, left)
            except (requests.ConnectionError, requests.Timeout) as error:
                failure = type(error).__name__
            else:
                if answer.status_code < 300:
                    return None
                failure = str(answer.status_code)
                if answer.status_code not in RETRIED_STATUSES:
                    break
                wait = _wait_asked_by(answer) or wait
            left = deadline - time.monotonic() - wait
            if left <= 0 or attempt == MOST_ATTEMPTS or closing.is_set():
                break
            closing.wait(wait)
        return failure

    def close(self) -> None:
        self._session.close()

    def _post(self, body: bytes, timeout: float) -> requests.Response:
        return self._session.post(
            self._url, body, timeout=timeout, verify=self._trusted, allow_redirects=False
        )


def _wait_asked_by(answer: requests.Response) -> float | None:
    headers = answer.headers
    return retry_after(lambda name: [headers[name]] if name in headers else [], time.time())
