import json
import shutil

import pytest

from proxy.cli import deliveries
from proxy.deliveries import upkeep
from proxy.store.records import Endpoint, LaneId
from proxy.store.store import open_store
from tests.deliveries.support import (
    SECRET,
    VERSION_1,
    accepted,
    addition,
    backlog,
    cli,
    listed,
    results,
    settled,
    shown,
)


@pytest.fixture
def ids(store):
    """Those of the sample store, by state."""
    return {each["state"]: each["id"] for each in listed(shutil.copy(VERSION_1, store))}


def test_list_gives_a_line_for_each_delivery_and_the_totals(store, ids):
    _, *rows, totals = cli("list", "--store", store).stdout.splitlines()
    assert [row.split()[0] for row in rows] == list(ids.values())
    assert "dead (refused)" in rows[1]
    assert totals == "1 waiting, 1 delivered, 1 dead"


def test_list_filters_and_pages(store, ids, monkeypatch):
    monkeypatch.setattr(deliveries, "STEP", 2)
    assert len(listed(store)) == 3
    assert [each["id"] for each in listed(store, "--dead")] == [ids["dead"]]
    assert [each["id"] for each in listed(store, "--state", "waiting")] == [ids["waiting"]]
    assert listed(store, "--route", "none") == []
    assert "raise --limit" in cli("list", "--store", store, "--limit", 2).stdout


def test_show_gives_the_time_and_result_of_each_attempt(store, ids):
    attempts = shown(store, ids["delivered"])["attempts"]
    rows = cli("show", ids["delivered"], "--store", store).stdout.splitlines()[-2:]
    assert [each["result"] for each in attempts] == ["503", "200"]
    assert [row.split()[1::2] for row in rows] == [[x["at"], x["result"]] for x in attempts]


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_no_output_has_a_query_a_header_value_or_a_body(store, ids, form):
    commands = [["list"], *(["show", id] for id in ids.values())]
    output = "".join(cli(*each, "--store", store, *form).output for each in commands)
    assert b"hush" in store.read_bytes()
    assert "/hooks" in output
    assert "hush" not in output


def test_drop_and_retry_change_nothing_if_one_id_is_wrong(store, ids):
    before = listed(store)
    for command, wrong in (("drop", "msg_\x1b\udcff"), ("retry", ids["delivered"])):
        done = cli(command, ids["dead"], wrong, "--store", store)
        assert (done.exit_code, done.stderr[:-1].isprintable()) == (1, True)
    assert listed(store) == before


def test_drop_removes_the_named_deliveries(store, ids):
    done = cli("drop", ids["dead"], ids["waiting"], ids["dead"], "--store", store, "--json")
    assert json.loads(done.stdout) == {"dropped": [ids["dead"], ids["waiting"]]}
    assert [each["id"] for each in listed(store)] == [ids["delivered"]]


def test_drop_takes_all_of_a_route_but_never_everything(store, ids, monkeypatch):
    monkeypatch.setattr(deliveries, "STEP", 2)
    assert cli("drop", "--store", store).exit_code == 2
    assert cli("drop", "--route", "other", "--store", store).stdout == "0 dropped\n"
    assert cli("drop", "--route", "default", "--store", store).stdout == "3 dropped\n"
    assert listed(store) == []


def test_drop_dead_spares_what_waits(store, ids):
    assert cli("drop", ids["waiting"], "--dead", "--store", store).exit_code == 2
    assert cli("drop", "--dead", "--route", "other", "--store", store).stdout == "0 dropped\n"
    assert cli("drop", "--dead", "--store", store).stdout == "1 dropped\n"
    assert {each["id"] for each in listed(store)} == {ids["waiting"], ids["delivered"]}


async def test_it_finds_by_endpoint_and_key_in_either_database(location):
    store = open_store(location)
    lanes = {name: LaneId("endpoints", name) for name in "ab"}
    for name in lanes:
        await store.put_endpoint(Endpoint(name, "https://example.com"), SECRET)
    a, b, other = [await store.add(addition(lane=lanes[x], key=y)) for x, y in ("ak", "bk", "aj")]
    await store.close()
    found = [
        [each["id"] for each in listed(location, *options.split())]
        for options in ("--endpoint a", "--key k", "--endpoint a --key k", "--endpoint \0")
    ]
    assert found == [[other, a], [b, a], [a], []]


def test_retry_dead_takes_only_dead_letters_of_the_route(store, ids):
    assert cli("retry", "--dead", "--route", "x", "--store", store).stdout == "0 queued again\n"
    done = cli("retry", "--dead", "--store", store, "--json")
    assert json.loads(done.stdout) == {"retried": [ids["dead"]]}
    assert shown(store, ids["dead"])["state"] == "waiting"


def test_a_policy_names_the_store_and_reveals_deliveries_without_a_route(store, ids):
    (policy := store.with_name("policy.yaml")).write_text(f"deliveries: {{store: {store.name}}}")
    done = cli("list", "--policy", policy)
    assert ids["dead"] in done.stdout
    assert "1 waiting for route default" in done.stderr


def test_a_missing_store_is_reported_and_not_created(store):
    assert "No such file" in cli("list", "--store", store).stderr
    assert "--store" in cli("list").stderr
    assert not list(store.parent.iterdir())


async def test_a_running_proxy_sends_a_dead_letter_that_is_retried(
    upstream, delivering, store, monkeypatch
):
    monkeypatch.setattr(upkeep, "EVERY", 0.02)
    id = await accepted(service := await delivering(await upstream(410, 200)))
    await settled(service)
    assert cli("retry", id, "--store", store).exit_code == 0
    await settled(service)
    assert (results(store, id), (await backlog(service)).dead) == (["410", "200"], 0)
