import asyncio

import pytest

from tests.recipes.payments import reserved
from tests.support.sockets import ask


@pytest.mark.parametrize(
    ("line", "status"), [("GET /orders", 200), ("POST /orders", 503), ("GET /healthz", 503)]
)
async def test_a_read_is_retried_but_not_a_write_or_the_health_check(recipe, line, status):
    _, port = await recipe("app", 503, 200)
    assert (await ask(port, *line.split())).status == status


async def test_a_write_waits_out_a_restart_that_the_health_check_reports(recipe):
    app, port = await recipe("app", 201)
    await app.stop()
    with reserved(app.port):
        order = asyncio.create_task(ask(port, "POST", "/orders", b"{}"))
        assert (await ask(port, "GET", "/healthz")).status == 502
        await app.start()
    assert (await order).status == 201
    assert [each.target for each in app.requests] == ["/orders"]
