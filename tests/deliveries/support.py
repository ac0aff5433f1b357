import asyncio
import base64
import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from click.testing import CliRunner

from proxy.cli import main
from proxy.config import parse_policy
from proxy.deliveries.parcels import parcel_of
from proxy.lab.model import make_request
from proxy.store.identity import host_name_of, identify
from proxy.store.records import Addition, LaneId
from tests.support.sockets import ask

SECRET = "whsec_" + base64.b64encode(b"a signing key that is only for tests").decode()
# A delivered, a dead and a waiting request. Later versions must still open it as it is.
VERSION_1 = Path(__file__).with_name("version-1.db")
HOOKS = LaneId("hooks")
QUICK = {"backoff": {"base": "2ms", "max": "10ms"}}


def settings(**policy):
    return parse_policy(json.dumps({"listen": "127.0.0.1:0", "admin": "off", **policy}).encode())


def run_aside(coroutine):
    """For a plain fixture, which must leave the test's own event loop alone."""
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(asyncio.run, coroutine).result()


def cli(*arguments):
    """On a thread, as it has an event loop of its own."""
    words = ["deliveries", *map(str, arguments)]
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(CliRunner().invoke, main, words, catch_exceptions=False).result()


def shown(store, id):
    return json.loads(cli("show", id, "--store", store, "--json").stdout)


def listed(store, *options):
    return json.loads(cli("list", "--store", store, "--json", *options).stdout)


def results(store, id):
    return [attempt["result"] for attempt in shown(store, id)["attempts"]]


def addition(body=b"{}", lane=HOOKS, key=None):
    request = make_request("POST", "/hooks", {"Idempotency-Key": key} if key else {})
    identity = identify(lane.route, lane.endpoint or host_name_of(request), request, body)
    return Addition(lane, parcel_of(request, body), identity)


async def post(service, body=b"{}", headers=None, target="/hooks"):
    return await ask(service.port, "POST", target, body, headers)


async def accepted(service, *args, **kwargs):
    answer = await post(service, *args, **kwargs)
    assert answer.status == 202
    return answer.json()["id"]


async def backlog(service, route="default"):
    return (await service.dispatcher.status()).backlogs[route]


async def until(holds):
    async with asyncio.timeout(10):
        while not await holds():
            await asyncio.sleep(0.003)


async def settled(service, route="default"):
    async def is_empty():
        return not (await backlog(service, route)).waiting

    await until(is_empty)
