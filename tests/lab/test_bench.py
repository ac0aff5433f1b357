import re

import pytest

from bench import faults, fleets, worlds
from bench.scenes import Restart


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


def test_the_fleet_table_has_a_column_for_each_size(capsys):
    assert fleets.report("blip", 3, [1], [1]) == []
    assert re.search(r"callers failed, % +\| 0.00 \|", capsys.readouterr().out)


def test_the_worlds_report_and_the_detail_name_what_they_played(capsys):
    worlds.main(["--count", "2"])
    worlds.main(["--show", "2"])
    printed = capsys.readouterr().out
    for part in ("of 2 worlds", "By kind of fault", "World 2: ", "By stream", "By second"):
        assert part in printed
