import time

import pytest

from tests.recipes.scripts import json_reply
from tests.support.sockets import ask, reply

ISSUES = "/repos/o/r/issues"
PRIMARY = {"message": "API rate limit exceeded for user ID 1."}
SECONDARY = {"message": "You have exceeded a secondary rate limit."}


def quota(remaining, resets_in):
    return {"x-ratelimit-remaining": remaining, "x-ratelimit-reset": int(time.time()) + resets_in}


@pytest.mark.parametrize("status", [403, 429])
@pytest.mark.parametrize(("message", "remaining"), [(PRIMARY, 0), (SECONDARY, 4000)])
async def test_a_limited_write_goes_again_after_retry_after(recipe, status, message, remaining):
    limited = json_reply(status, message, {"retry-after": "0.01", **quota(remaining, 3000)})
    _, port = await recipe("github", limited, 201)
    assert (await ask(port, "POST", ISSUES, b"{}")).status == 201


@pytest.mark.parametrize("status", [403, 429])
async def test_a_quota_that_resets_much_later_is_reported_at_once(recipe, status):
    _, port = await recipe("github", json_reply(status, PRIMARY, quota(0, 3000)), 200)
    response = await ask(port, "GET", ISSUES)
    assert (response.status, response.json()) == (status, PRIMARY)
    assert "stop=retry_after" in response.header("proxy-status")


@pytest.mark.parametrize(
    ("message", "remaining", "resets_in", "too_short"),
    [(PRIMARY, 0, 110, "70s"), (SECONDARY, 4000, 3000, "59s")],
)
async def test_without_retry_after_the_wait_is_the_reset_or_a_minute(
    recipe, message, remaining, resets_in, too_short
):
    _, port = await recipe("github", json_reply(403, message, quota(remaining, resets_in)), 200)
    # A deadline shows the length of the wait without sitting through it.
    response = await ask(port, "GET", ISSUES, headers={"Retry-Proxy-Timeout": too_short})
    assert response.status == 403
    assert "stop=deadline" in response.header("proxy-status")


async def test_a_lack_of_permission_is_not_retried(recipe):
    denied = json_reply(403, {"message": "Resource not accessible by integration"}, quota(9, 60))
    _, port = await recipe("github", denied, 200)
    assert (await ask(port, "GET", ISSUES)).status == 403


@pytest.mark.parametrize(
    ("method", "status"), [("GET", 200), ("POST", 502), ("PUT", 502), ("DELETE", 502)]
)
async def test_only_a_read_is_repeated_after_a_server_error(recipe, method, status):
    _, port = await recipe("github", 502, 200)
    assert (await ask(port, method, "/repos/o/r/pulls/1/merge")).status == status


async def test_the_next_page_leads_back_through_the_proxy(recipe):
    async def first_page(peer, message):
        link = f'<https://{message.header("host")}{ISSUES}?page=2>; rel="next"'
        peer.send(reply(headers={"Link": link}))

    _, port = await recipe("github", first_page)
    response = await ask(port, "GET", ISSUES, headers={"Host": "sidecar:8080"})
    assert response.header("link") == f'<http://sidecar:8080{ISSUES}?page=2>; rel="next"'
