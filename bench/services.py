"""The official Stripe, OpenAI and Anthropic clients, through one policy, against local mocks.

Exits 1 if a call fails in a burst of faults, a failover takes a second, or a first token is late.
It needs the extra `clients`. To try an installed wheel, name its command:

    python -m bench.services --command /opt/venv/bin/retry-proxy
"""

import asyncio
import json
import statistics
import sys
import time

import anthropic
import openai
import stripe
from aiohttp import web

from bench.processes import HOST, free_port, scratch_folder, serving
from bench.report import command_line, figure, print_table

POLICY = """\
services:
  stripe: {recipe: stripe}
  anthropic: {recipe: anthropic}
  openai: {recipe: openai}
  ai:
    recipe: openai
    defaults: {fallback: {upstream: second, after: 1}}
  second:
    recipe: openai
    set_headers: {authorization: Bearer other}
"""
BURST, EVERY, CALLS = 8, 2, 7
CHAT = {"model": "any", "messages": [{"role": "user", "content": "Hello"}], "stream": True}
OPENAI_OVERLOAD = {"error": {"code": "server_is_overloaded", "message": "Later."}}
CLAUDE_OVERLOAD = {"type": "error", "error": {"type": "overloaded_error", "message": "Later."}}


class Mock:
    """All three APIs. Until `faulty_until` it answers with `fault`: a status, or a first event."""

    def __init__(self) -> None:
        self.fault, self.faulty_until, self.copies, self.port = "", 0.0, 0, free_port()

    async def start(self) -> "Mock":
        app = web.Application()
        app.router.add_post("/{path:.*}", self._answer)
        self.runner = web.AppRunner(app, access_log=None)
        await self.runner.setup()
        await web.TCPSite(self.runner, HOST, self.port).start()
        return self

    async def _answer(self, request: web.Request) -> web.StreamResponse:
        await request.read()
        self.copies += 1
        fault = self.fault if time.monotonic() < self.faulty_until else ""
        if fault.isdigit():
            return web.json_response({"error": {"message": "Later."}}, status=int(fault))
        if request.path == "/v1/customers":
            return web.json_response({"id": "cus_1", "object": "customer"})
        if request.path == "/v1/messages":
            event = CLAUDE_OVERLOAD if fault else {"type": "message_start", "message": {}}
            start = f"event: {event['type']}\n"
        else:
            start, event = "", OPENAI_OVERLOAD if fault else {"choices": []}
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        await asyncio.sleep(0.1 if fault else 0.01)
        self.token_at = time.perf_counter()
        await response.write(f"{start}data: {json.dumps(event)}\n\n".encode())
        await asyncio.sleep(0.01)
        return response


async def call(vendor: str, url: str) -> float:
    """Gives the time of the answer, or of its first event. Raises as the client does."""
    if vendor == "stripe":
        direct = stripe.RequestsClient(proxy={"http": ""})
        client = stripe.StripeClient(
            "sk_test", base_addresses={"api": url}, http_client=direct, max_network_retries=0
        )
        await asyncio.to_thread(client.v1.customers.create)
        return time.perf_counter()
    if vendor == "openai":
        http = openai.DefaultAsyncHttpxClient(trust_env=False)
        chat = openai.AsyncOpenAI(
            api_key="k", base_url=f"{url}/v1", max_retries=0, http_client=http
        )
        starting = chat.chat.completions.create(**CHAT)
    else:
        http = anthropic.DefaultAsyncHttpxClient(trust_env=False)
        claude = anthropic.AsyncAnthropic(
            api_key="k", base_url=url, max_retries=0, http_client=http
        )
        starting = claude.messages.create(**CHAT, max_tokens=9)
    async with http:
        (first,) = [time.perf_counter() async for _ in await starting]
    return first


async def steady(vendor: str, url: str) -> tuple[int, float]:
    """A call every two seconds. Gives how many failed, and the longest that one took."""

    async def timed(number: int) -> float:
        await asyncio.sleep(number * EVERY)
        began = time.perf_counter()
        return await call(vendor, url) - began

    ends = await asyncio.gather(*map(timed, range(CALLS)), return_exceptions=True)
    times = [each for each in ends if isinstance(each, float)]
    return CALLS - len(times), max(times, default=0)


async def burst(vendor: str, fault: str, mock: Mock, url: str) -> list[str]:
    mock.fault, mock.faulty_until, mock.copies = fault, time.monotonic() + BURST, 0
    failed, longest = await steady(vendor, f"{url}/{vendor}")
    return [f"{vendor}, {fault}", str(failed), figure(longest), figure(mock.copies / CALLS)]


async def first_token_ms(vendor: str, mock: Mock, url: str) -> list[float]:
    return [1000 * (await call(vendor, url) - mock.token_at) for _ in range(100)]


async def play(command: list[str]) -> int:
    names = "stripe", "anthropic", "openai", "ai", "second"
    mocks, port = {name: await Mock().start() for name in names}, free_port()
    flags = [f"--upstream={name}=http://{HOST}:{mock.port}" for name, mock in mocks.items()]
    url, rows, delays = f"http://{HOST}:{port}", [], []
    with scratch_folder() as folder:
        (folder / "policy.yaml").write_text(POLICY)
        run = ["run", str(folder / "policy.yaml"), f"--listen={HOST}:{port}", "--admin=off"]
        with serving([*command, *run, *flags], port):
            for vendor in ("openai", "anthropic"):
                mock = mocks[vendor]
                direct = await first_token_ms(vendor, mock, f"http://{HOST}:{mock.port}")
                ours = await first_token_ms(vendor, mock, f"{url}/{vendor}")
                added = [x - y for x, y in zip(sorted(ours), sorted(direct), strict=True)]
                delays.append((vendor, statistics.median(added), added[94]))
            for fault in ("503", "529", "first event"):
                vendors = names[fault == "first event" : 3]
                rows += await asyncio.gather(*(burst(x, fault, mocks[x], url) for x in vendors))
            await call("openai", f"{url}/ai")
            await mocks["ai"].runner.cleanup()
            failed, longest = await steady("openai", f"{url}/ai")
    load = figure(mocks["second"].copies / CALLS)
    rows.append(["openai, gone for good", str(failed), figure(longest), load])
    print_table(f"{CALLS} calls, {EVERY} s apart", ["", "failed", "longest, s", "load"], rows)
    print_table(
        "Added to a first token, ms",
        ["", "median", "p95"],
        [[vendor, *map(figure, rest)] for vendor, *rest in delays],
    )
    return int(any(row[1] != "0" for row in rows) or longest >= 1 or any(x[1] >= 5 for x in delays))


def main(arguments: list[str]) -> int:
    parser = command_line(__doc__)
    parser.add_argument("--command", help="in place of this checkout's proxy")
    command = parser.parse_args(arguments).command
    stripe.enable_telemetry = False
    return asyncio.run(play([command] if command else [sys.executable, "-m", "proxy"]))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
