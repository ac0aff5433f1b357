import base64
import json
from pathlib import Path

from click.testing import CliRunner

from proxy.cli import main
from proxy.config import parse_policy
from proxy.deliveries.parcel import Parcel, new_id
from proxy.lab.model import make_request
from tests.support.sockets import ask, eventually

SECRET = "whsec_" + base64.b64encode(b"a signing key that is only for tests").decode()
# A delivered, a dead and a waiting request. Later versions must still open it as it is.
VERSION_1 = Path(__file__).with_name("version-1.db")
QUICK = {"backoff": {"base": "2ms", "max": "10ms"}}


def settings(**policy):
    return parse_policy(json.dumps({"listen": "127.0.0.1:0", "admin": "off", **policy}).encode())


def cli(*arguments):
    return CliRunner().invoke(main, ["deliveries", *map(str, arguments)], catch_exceptions=False)


def shown(store, id):
    return json.loads(cli("show", id, "--store", store, "--json").stdout)


def listed(store, *options):
    return json.loads(cli("list", "--store", store, "--json", *options).stdout)


def results(store, id):
    return [attempt["result"] for attempt in shown(store, id)["attempts"]]


def parcel(body=b"{}", target="/hooks", headers=None, now=0):
    headers = {"Host": "app", "Content-Length": str(len(body)), **(headers or {})}
    request = make_request("POST", target.partition("?")[0], headers)
    request.target = target
    return Parcel.pack(new_id(now), request, body)


async def post(service, body=b"{}", headers=None, target="/hooks"):
    return await ask(service.port, "POST", target, body, headers)


async def accepted(service, *args, **kwargs):
    answer = await post(service, *args, **kwargs)
    assert answer.status == 202
    return answer.json()["id"]


def backlog(service, route="default"):
    return service.dispatcher.backlogs()[route]


async def settled(service, route="default"):
    await eventually(lambda: not backlog(service, route).waiting)
