"""The admin port. It only ever reads."""

import base64
import hashlib
import json
import logging
import re
from functools import cache
from http import HTTPStatus
from pathlib import Path

from aiohttp import web

from proxy.telemetry.history import STEP
from proxy.telemetry.state import State
from proxy.telemetry.status import status_of

log = logging.getLogger(__name__)

PAGE = Path(__file__).with_name("page")
KEEP_ALIVE = 120.0
HEADERS = {"Cache-Control": "no-store", "X-Content-Type-Options": "nosniff"}


class Admin(web.Server):
    def __init__(self, state: State) -> None:
        super().__init__(self._answer, handler_cancellation=True)
        self._state = state
        self._stepper = self._loop.call_later(STEP, self._step)

    def __call__(self) -> web.RequestHandler:
        return _Connection(self, loop=self._loop, keepalive_timeout=KEEP_ALIVE, access_log=None)  # type: ignore[arg-type]

    async def close(self) -> None:
        self._stepper.cancel()
        self.pre_shutdown()
        await self.shutdown(timeout=0.1)

    def _step(self) -> None:
        self._stepper = self._loop.call_later(STEP, self._step)
        for observer in self._state.observers.values():
            observer.history.step()

    async def _answer(self, request: web.BaseRequest) -> web.Response:
        if request.method not in ("GET", "HEAD"):
            return _text(405, "The admin port takes only GET and HEAD.", Allow="GET, HEAD")
        match request.path:
            case "/healthz":
                return _text(200, "ok")
            case "/readyz":
                return _text(200, "ready") if self._state.ready else _text(503, "not ready")
            case "/metrics":
                from proxy.telemetry import metrics

                return _response(200, await metrics.render(self._state), metrics.CONTENT_TYPE)
            case "/status":
                status = status_of(self._state, request.query.get("history") != "off")
                return _response(200, json.dumps(status).encode() + b"\n", "application/json")
            case "/":
                page, policy = _page()
                headers = {"Content-Security-Policy": policy}
                return _response(200, page, "text/html; charset=utf-8", **headers)
        return _text(404, "This is the admin port. Try /, /status, /metrics, /healthz or /readyz.")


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

    def digest(name: str) -> str:
        return f"'sha256-{base64.b64encode(hashlib.sha256(read(name).encode()).digest()).decode()}'"

    page = re.sub(r"/\* (\w+\.\w+) \*/", lambda found: read(found[1]), read("index.html"))
    return page.encode(), (
        f"default-src 'none'; script-src {digest('page.js')}; style-src {digest('page.css')}; "
        "connect-src 'self'; img-src data:; base-uri 'none'"
    )
