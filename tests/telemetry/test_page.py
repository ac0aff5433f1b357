"""The status page in a real browser, against what real callers saw."""

import re

import pytest

from tests.support.sockets import ask, reply
from tests.telemetry.browser import CHROMIUM, DESKTOP, PHONE, chromium, new_tab
from tests.telemetry.callers import with_aiohttp, with_urllib

pytestmark = pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")

MARKUP = "<img src=x onerror=document.title=1>"
SHOWN_TEXTS = """(() => {
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), found = [];
  while (walker.nextNode()) {
    const node = walker.currentNode;
    if (node.data.trim() && node.parentElement.checkVisibility()) found.push(node);
  }
  return found;
})()"""
# Those that reach past the screen, or have a word broken that would fit on a line.
UNREADABLE = f"""{SHOWN_TEXTS}
.filter((node) => [...node.data.matchAll(/\\w{{2,20}}/g)].some((word) => {{
  const range = new Range();
  range.setStart(node, word.index);
  range.setEnd(node, word.index + word[0].length);
  const boxes = range.getClientRects();
  return boxes.length > 1 || boxes[0].right > innerWidth;
}})).map((node) => node.data)"""
LEAST_CONTRAST = f"""(() => {{
  const pen = new OffscreenCanvas(1, 1).getContext("2d");
  const brightness = (colour) => {{
    pen.fillStyle = colour;
    pen.fillRect(0, 0, 1, 1);
    const [r, g, b] = [...pen.getImageData(0, 0, 1, 1).data].map((each) => each / 255)
      .map((each) => (each <= 0.04045 ? each / 12.92 : ((each + 0.055) / 1.055) ** 2.4));
    return 0.2126 * r + 0.7152 * g + 0.0722 * b + 0.05;
  }};
  const behind = (node) => {{
    const colour = getComputedStyle(node).backgroundColor;
    return colour === "rgba(0, 0, 0, 0)" ? behind(node.parentElement) : colour;
  }};
  return Math.min(...{SHOWN_TEXTS}.map(({{ parentElement: node }}) => {{
    const ratio = brightness(getComputedStyle(node).color) / brightness(behind(node));
    return Math.max(ratio, 1 / ratio);
  }}));
}})()"""


@pytest.fixture(scope="module")
def browser():
    with chromium() as port:
        yield port


@pytest.fixture
async def tab(browser):
    async with new_tab(browser) as tab:
        yield tab


async def looks(tab, seen):
    """Opens the page, and gives a turn in each width and colour scheme, in which it can be read."""
    await seen.service.telemetry.totals.step()
    await tab.open(seen.admin)
    for width, scheme in ((DESKTOP, "light"), (PHONE, "dark"), (PHONE, "light"), (DESKTOP, "dark")):
        await tab.look(width, scheme)
        assert await tab.run("document.documentElement.scrollWidth") <= width
        assert await tab.run(UNREADABLE) == []
        assert await tab.run(LEAST_CONTRAST) >= 4.5
        assert not re.search(r"NaN|undefined|null|false|\[object", await tab.text("body"))
        yield


async def test_impatient_callers(upstream, watched, tab):
    backend = await upstream()
    seen = await watched(backend, defaults={"rate_limit": "3600001/h"})
    saw = await with_aiohttp(seen.port, ["/"] * 6, patience=10)
    await backend.stop()
    saw += await with_aiohttp(seen.port, ["/"] * 7)
    await seen.until(lambda each: each["totals"]["recent"]["callers"] == len(saw))
    async for _ in looks(tab, seen):
        assert await tab.tile("Succeeded") == ["46.1%", f"{saw.count(200)} of {len(saw)} callers"]
        assert (await tab.tile("Callers failed"))[0] == str(saw.count(None))
        assert "is down (refused). since" in (await tab.texts("#troubles .card"))[0]
        assert "limited to 3600001/h" in await tab.text(".route")
        assert re.fullmatch(r"(\d\d:\d\d:\d\d ?){6}", await tab.text(".axis"))


async def test_a_hung_upstream(upstream, watched, late, tab):
    seen = await watched(await upstream("hang"))
    saw = await with_urllib(seen.port, ["/search"] * 15)
    await seen.until(lambda each: each["totals"]["in_flight"]["gave_up"] == len(saw))
    async for _ in looks(tab, seen):
        assert await tab.tile("Succeeded") == ["0%", f"0 of {saw.count(None)} callers"]
        count, oldest = await tab.tile("In flight")
        assert (count, oldest.startswith("the oldest for")) == ("15", True)
        assert await tab.texts('[data-key="In flight"] .failed') == ["15"]
        assert "15 callers have gone" in await tab.text("#troubles")


async def test_a_sick_replica(upstream, watched, tab):
    sick, well = await upstream(503), await upstream()
    seen = await watched([sick.url, well.url], upstreams={"untried": well.url})
    live, saw = seen.service.runtime.upstreams["default"], []
    while not any(map(live.why_left_out, live.replicas)):
        saw.append(await ask(seen.port))
    assert {each.status for each in saw} == {200}
    saved = sum(bool(each.header("proxy-status")) for each in saw)
    async for _ in looks(tab, seen):
        assert await tab.tile("Succeeded") == ["100%", f"{len(saw)} of {len(saw)} callers"]
        assert (await tab.tile("Callers saved"))[0] == str(saved)
        assert f"127.0.0.1:{sick.port} is left out (503)" in await tab.text("#troubles")
        pills = await tab.texts('[data-key="Upstreams"] .pill')
        assert sorted(pills) == ["left out: failures", "unknown", "up"]


async def test_dead_letters(upstream, watched, tab, tmp_path):
    receiver = await upstream(500, 500, 410)
    seen = await watched(
        receiver,
        deliveries={"store": str(tmp_path / "d.db")},
        defaults={"deliver": {"backoff": {"base": "1ms"}}},
    )
    for _ in range(3):
        assert (await ask(seen.port, "POST", body=b"{}")).status == 202
    await seen.until(lambda each: each["deliveries"][0]["dead"] == 3)
    async for _ in looks(tab, seen):
        assert await tab.tile("Delivery attempts") == [str(len(receiver.requests)), "5 failed"]
        assert "3 got 410, 2 got 500" in await tab.text('[data-key="Deliveries"]')
        trouble = await tab.text("#troubles")
        assert "has 3 dead letters" in trouble and "the last attempt got 410" in trouble
        assert "retry-proxy deliveries retry --dead --route=default" in trouble


async def test_the_page_alone_says_why_one_request_failed(upstream, watched, tab):
    seen = await watched(await upstream(500, reply(404)))
    for number in range(7, 80):
        await ask(seen.port, "GET", f"/orders/{number}")
    await tab.open(seen.admin, PHONE)
    await tab.type("path", "/orders/7")
    await tab.until("document.querySelector('#requests b').textContent === 'GET /orders/7'")
    row = (await tab.texts("#requests tbody tr"))[0]
    assert "failed 500" in row and "500 is not a status that this route retries." in row


async def test_from_elsewhere_paths_appear_with_the_token(
    upstream, watched, tab, tmp_path, monkeypatch
):
    monkeypatch.setattr("proxy.telemetry.admin.is_local", lambda _: False)
    deliveries = {"store": str(tmp_path / "d.db"), "api_token": "t" * 32}
    seen = await watched(await upstream(500), deliveries=deliveries)
    await ask(seen.port, "GET", "/orders/7")
    await tab.open(seen.admin)
    assert "/orders/7" not in await tab.text("body")
    await tab.type("token", "t" * 32)
    await tab.until("document.body.innerText.includes('GET /orders/7')")


async def test_names_paths_and_errors_stay_text(upstream, watched, tab):
    routes = [{"name": MARKUP, "match": {"prefix": "/a"}}]
    seen = await watched(await upstream(500), routes=routes)
    seen.service.telemetry.reload_failed(MARKUP)
    await ask(seen.port, "GET", "/a/<script>x</script>")
    async for _ in looks(tab, seen):
        assert (await tab.texts(".route h2"))[0] == await tab.text("#troubles pre") == MARKUP
        assert "GET /a/<script>x</script>" in await tab.text("#requests")
        assert await tab.texts("main img, main script") == []


async def test_cards_keep_their_order_and_a_selection_survives(upstream, watched, tab):
    routes = [{"name": f"route-number-{n}", "match": {"prefix": f"/{n}"}} for n in range(60)]
    seen = await watched(await upstream(500), routes=routes)
    await ask(seen.port, "GET", "/40/first")
    async for _ in looks(tab, seen):
        before = await tab.texts(".route h2")
    await tab.run("getSelection().selectAllChildren(document.querySelector('#requests b'))")
    for path in ("/30", "/40/a", "/40/b", "/40/c", "/40/d", "/40/e"):
        await ask(seen.port, "GET", path)
    await tab.run("refresh()")
    assert await tab.texts(".route h2") == [*before, "route-number-30"]
    assert await tab.run("getSelection().toString()") == "GET /40/first"
    assert (await tab.texts("#requests b"))[0] == "GET /40/e"
    assert (await tab.tile("Callers failed"))[0] == "7"

    await tab.run("document.querySelector('tr[data-key=route-number-55] button').click()")
    await tab.until("document.querySelector('.route:last-child').dataset.key.endsWith('-55')")


async def test_stale_figures_say_how_old_they_are(upstream, watched, tab):
    seen = await watched(await upstream())
    await tab.open(seen.admin)
    assert await tab.text("#troubles") == "Nothing is wrong now."
    await seen.service.stop(delay=0, grace=0)
    await tab.run("latest.at -= 42000, refresh()")
    assert re.search(
        r"does not answer. The figures below are [45]\d s old", await tab.text("#stale")
    )
    assert await tab.text("#health") == "unreachable"
