import re

import pytest

from bench import faults, fleets
from bench.mixed import Callers, Upstream
from bench.scenes import Restart
from bench.worlds import survey


@pytest.mark.parametrize("name", faults.ALL)
def test_each_scene_gives_every_figure_that_it_has_a_bar_for(name):
    scene = faults.ALL[name](rate=3)
    assert faults.play_virtually(scene, faults.OURS).keys() >= scene.bar.keys()


def test_a_missed_bar_is_named_and_fails_the_run(capsys):
    assert faults.main(["flaky", "--clock", "virtual", "--set", "rate=5", "share=1"]) == 1
    assert "Missed: flaky errors 100.00 > 0.3" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("--clock virtual --set sidecars=0", "sidecars must be"),
        ("flaky --clock virtual --set length=1", "no chosen scene has the field length"),
    ],
)
def test_bad_options_are_named(line, complaint, capsys):
    with pytest.raises(SystemExit):
        faults.main(line.split())
    assert complaint in capsys.readouterr().err


async def test_real_sidecars_hide_a_restart_that_fails_direct_callers():
    scene = Restart(rate=40, seconds=1, start=0.1, length=0.8, sidecars=2)
    direct, ours = [await faults.play_over_sockets(scene, x) for x in (faults.DIRECT, faults.OURS)]
    assert direct["errors"] > ours["errors"] == ours["duplicates"] == 0


def test_the_summary_has_each_scene_and_leaves_out_what_is_zero_for_everyone(capsys):
    faults.main(["blip", "restart", "--clock", "virtual", "--set", "rate=5"])
    summary = capsys.readouterr().out.partition("Summary of faults")[2]
    assert "| `blip` | errors | 100 | **0** |" in summary
    assert "`restart`" in summary and "duplicates" not in summary


@pytest.mark.parametrize(
    ("name", "sizes"), [("blip", [5, 5, 2]), ("sidecars-blip", [6, 6]), ("name-503", [12])]
)
def test_plays_go_side_by_side_as_far_as_their_rates_and_processes_allow(name, sizes):
    batches = faults.batches([(name, "any")] * 12, {name: faults.ALL[name]()}, processes=250)
    assert list(map(len, batches)) == sizes


@pytest.mark.parametrize("http2", [False, True])
async def test_the_soak_notices_a_post_that_arrives_twice(http2):
    wrong = []
    await (upstream := Upstream(wrong)).start()
    callers = Callers(upstream.port, upstream, wrong)
    order = callers.order(method="POST", upload=100_000, download=100_000, http2=http2)
    assert (await callers.call(order), wrong) == ("right", [])
    await callers.call(order)
    callers.hang_up()
    upstream.crash()
    assert wrong == [f"the upstream got POST {order.target} twice"]


def test_the_fleet_table_has_a_column_for_each_size(capsys):
    assert fleets.report("blip", 3, [1], [1]) == []
    assert re.search(r"callers failed, % +\| 0.00 \|", capsys.readouterr().out)


def test_the_worlds_report_and_the_detail_name_what_they_played(capsys):
    survey.main(["--count", "2"])
    survey.main(["--show", "2"])
    printed = capsys.readouterr().out
    for part in ("of 2 worlds", "By kind of fault", "World 2: ", "By stream", "By second"):
        assert part in printed
