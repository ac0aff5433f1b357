"""The admin port. Apart from the API, which has a token, it only ever reads."""

import asyncio
import base64
import contextlib
import hashlib
import logging
import re
from collections.abc import Iterator
from functools import cache
from http import HTTPStatus
from pathlib import Path

from aiohttp import web

from proxy.telemetry.access import has_token, is_local
from proxy.telemetry.history import STEP
from proxy.telemetry.state import ProxyState

log = logging.getLogger(__name__)

PAGE = Path(__file__).with_name("page")
KEEP_ALIVE = 120.0
BATCH = 32 * 1024
LARGEST_DOCUMENT = 16 * 1024  # that a handler reads whole
HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


async def admin_for(state: ProxyState) -> "Admin":
    runner = web.AppRunner(web.Application(client_max_size=LARGEST_DOCUMENT))
    await runner.setup()
    assert runner.server is not None
    return Admin(state, runner.server)


class Admin(web.Server):
    def __init__(self, state: ProxyState, blank: web.Server) -> None:
        """`blank` is an application's server. Its kind of request is what the API needs."""
        factory = blank.request_factory
        super().__init__(self._answer, request_factory=factory, handler_cancellation=True)
        self._state = state
        self._one_at_a_time = asyncio.Lock()  # so that many readers stall traffic no more than one
        self._event_loop = asyncio.get_running_loop()
        self._stepper = asyncio.create_task(self._step_for_ever())

    def __call__(self) -> web.RequestHandler:
        return _Connection(
            self,
            loop=self._event_loop,
            keepalive_timeout=KEEP_ALIVE,
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,  # an event's body goes on as it came
        )

    async def close(self) -> None:
        self._stepper.cancel()
        self.pre_shutdown()
        await self.shutdown(timeout=0.1)

    async def _step_for_ever(self) -> None:
        state, now = self._state, self._event_loop.time
        state.stepped_at = now()
        while True:
            await asyncio.sleep(state.stepped_at + STEP - now())
            state.stepped_at = now()
            await state.totals.step()

    async def _answer(self, request: web.BaseRequest) -> web.StreamResponse:
        if request.path == "/api" or request.path.startswith("/api/"):
            api = self._state.api
            return await api(request) if api else _text(404, "Set deliveries.api_token for this.")
        if request.method not in ("GET", "HEAD"):
            return _text(405, "The admin port takes only GET and HEAD.", Allow="GET, HEAD")
        match request.path:
            case "/healthz":
                return _text(200, "ok")
            case "/readyz":
                return _text(200, "ready") if self._state.ready else _text(503, "not ready")
            case "/metrics":
                from proxy.telemetry import metrics

                await self._state.refresh()
                return await self._stream(
                    request, metrics.render(self._state), metrics.CONTENT_TYPE
                )
            case "/status":
                return await self._status(request)
            case "/":
                page, policy = _page()
                headers = {"Content-Security-Policy": policy}
                return _response(200, page, "text/html; charset=utf-8", **headers)
        return _text(404, "This is the admin port. Try /, /status, /metrics, /healthz or /readyz.")

    async def _status(self, request: web.BaseRequest) -> web.StreamResponse:
        from proxy.telemetry.status import Question, status_text

        state, query = self._state, request.query
        with_paths = is_local(request) or has_token(request, state.deliveries.api_token)
        if query.get("path") and not with_paths:
            refusal = "Paths are only for a caller on loopback, or with the API token."
            return _text(403, refusal, **{"WWW-Authenticate": "Bearer"})
        charts = None if query.get("history") == "off" else query.getall("chart", [])
        await state.refresh()
        async with self._one_at_a_time:
            status = await status_text(state, Question(with_paths, query.get("path", ""), charts))
        return await self._stream(request, status, "application/json")

    async def _stream(
        self, request: web.BaseRequest, parts: Iterator[bytes], kind: str
    ) -> web.StreamResponse:
        """With thousands of routes, the whole would take tens of megabytes and seconds to make.

        The usual one fits one batch, and so shows one moment.
        """
        batch = _next_batch(parts)
        if len(batch) < BATCH or request.method == "HEAD":
            return _response(200, batch, kind)
        response = web.StreamResponse(headers=HEADERS | {"Content-Type": kind})
        with contextlib.suppress(ConnectionError):
            await response.prepare(request)
            while batch:
                await response.write(batch)
                async with self._one_at_a_time:
                    batch = _next_batch(parts)
                    await asyncio.sleep(0)  # traffic goes on meanwhile
        return response


class _Connection(web.RequestHandler):
    def handle_error(
        self,
        request: web.BaseRequest,
        status: int = 500,
        exc: BaseException | None = None,
        message: str | None = None,
    ) -> web.StreamResponse:
        """aiohttp's own answer would quote the request."""
        if status >= 500:
            log.error("internal error", exc_info=exc)
        response = _text(status, HTTPStatus(status).phrase)
        response.force_close()
        return response


def _next_batch(parts: Iterator[bytes]) -> bytes:
    batch = bytearray()
    while len(batch) < BATCH and (part := next(parts, None)) is not None:
        batch += part
    return bytes(batch)


def _response(status: int, body: bytes, kind: str, **headers: str) -> web.Response:
    return web.Response(
        status=status, body=body, headers=HEADERS | headers | {"Content-Type": kind}
    )


def _text(status: int, text: str, **headers: str) -> web.Response:
    return _response(status, f"{text}\n".encode(), "text/plain; charset=utf-8", **headers)


@cache
def _page() -> tuple[bytes, str]:
    """The page as one document, and a policy that lets nothing else run in it or load."""

    def read(name: str) -> str:
        return (PAGE / name).read_text(encoding="utf-8")

    def digest(tag: str) -> str:
        text = page.partition(f"<{tag}>")[2].partition(f"</{tag}>")[0]
        return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"

    page = re.sub(r"/\* (\w+\.\w+) \*/", lambda found: read(found[1]), read("index.html"))
    return page.encode(), (
        f"default-src 'none'; script-src {digest('script')}; style-src {digest('style')}; "
        "connect-src 'self'; img-src data:; base-uri 'none'"
    )
