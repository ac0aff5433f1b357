import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from proxy.cli import main, simulate
from proxy.lab.presets import PRESETS

ROOT = Path(__file__).parents[2]


def run(line, **runner):
    return CliRunner(**runner).invoke(main, ["simulate", *shlex.split(line)])


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("name", PRESETS)
def test_each_scenario_prints_a_table_and_a_chart_in_80_columns(name):
    result = run(f"{name} --rate 5 --callers 5", env={"COLUMNS": "80"})
    assert (result.exit_code, result.stderr) == (0, "")
    for contender in ("no proxy", "immediate retries", "defaults"):
        assert re.search(rf"^{contender} +\S+% .*\dx", result.stdout, re.MULTILINE)
        assert re.search(rf"^ +{contender}\n +[\d,]+/s │", result.stdout, re.MULTILINE)
    assert max(map(len, result.stdout.splitlines())) <= 80


@pytest.mark.parametrize("line", ["blip --rate 5", "contention --clients 3 --trials 2"])
def test_a_terminal_without_unicode_gets_ascii(line):
    result = run(line, charset="ascii")
    assert result.exit_code == 0
    assert result.stdout.isascii()


def test_a_seed_gives_the_same_output_in_another_process():
    line = "overload --rate 40 --capacity 50 --sidecars 2 --duration 8s --json --seed"
    command = [sys.executable, "-m", "proxy", "simulate", *line.split(), "7"]
    other = subprocess.check_output(command, cwd=ROOT, env={**os.environ, "PYTHONHASHSEED": "5"})
    assert run(f"{line} 7").stdout_bytes == other
    assert json.loads(run(f"{line} 8").stdout)["results"] != json.loads(other)["results"]


def test_policies_need_no_upstream_and_are_compared_by_route():
    Path("a.yaml").write_text("routes: [{name: api, match: {prefix: /api}, retry: off}]")
    Path("b.yaml").write_text("routes: [{name: api, match: {prefix: /api}}]")
    result = run(
        "flaky --rate 10 --policy a.yaml --policy b.yaml --route api --no-baselines --json"
    )
    errors = {
        each["name"]: each["overall"]["errors"] for each in json.loads(result.stdout)["results"]
    }
    assert list(errors) == ["a.yaml", "b.yaml"]
    assert errors["a.yaml"] > errors["b.yaml"] == 0


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ("--max-errors 0 --max-load 1.6", None),
        ("--max-load 1.1x", "defaults: the load is 1."),
        ("--status 500 --max-errors 10%", "which is over --max-errors 10%"),
        ("--status 500 --max-errors 1", "which is over --max-errors 1\n"),
        ("--status 500 --max-errors 40% --max-load 1", None),
    ],
)
def test_bounds_set_the_exit_status_and_spare_the_baselines(options, complaint):
    result = run(f"flaky --duration 2s --rate 50 --json {options}")
    assert len(json.loads(result.stdout)["results"]) > 1
    assert result.exit_code == bool(complaint)
    assert complaint in result.stderr if complaint else not result.stderr


def test_a_fleet_lowers_the_load_of_quiet_sidecars():
    def load(more):
        result = run(f"blip --sidecars 30 --rate 30 --no-baselines --json {more}")
        return json.loads(result.stdout)["results"][0]["load_in_fault"]

    assert load("--fleet") < 1.4 < load("")


def test_contention_prints_calls_and_seconds_for_each_jitter():
    costs = json.loads(run("contention --clients 5 --trials 2 --json").stdout)
    assert set(costs) == {"immediate", "none", "additive", "equal", "full", "decorrelated"}
    assert all(set(cost) == {"calls", "seconds"} for cost in costs.values())


def test_a_file_name_stays_text_in_the_table_and_the_chart():
    name = "[b]<i>$x$.yaml"
    Path(name).write_text("defaults: {retry: off}")
    result = run(f"blip --rate 5 --no-baselines --policy '{name}' --svg chart.svg")
    assert name in result.stdout
    assert name in ElementTree.parse("chart.svg").getroot().itertext()


def test_the_same_run_saves_the_same_chart():
    for file in ("a.svg", "b.svg"):
        run(f"contention --clients 3 --trials 1 --svg {file}")
    assert "full jitter" in Path("a.svg").read_text()
    assert Path("a.svg").read_bytes() == Path("b.svg").read_bytes()


def test_svg_without_the_extra_says_what_to_install(monkeypatch):
    monkeypatch.setattr(simulate, "find_spec", lambda name: None)
    result = run("blip --svg chart.svg")
    assert (result.exit_code, result.stdout) == (1, "")
    assert "retry-proxy[plot]" in result.stderr


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("blip --policy missing.yaml", "missing.yaml: cannot read"),
        ("blip --policy faulty.yaml", "did you mean max_retries?"),
        ("blip --policy routes.yaml --route order", "did you mean orders?"),
        ("blip --route orders", "--route needs --policy"),
        ("blip --fault-length 3", "has no unit; write 3s"),
        ("blip --method GTE", "did you mean GET?"),
        ("blip --rate nan", "is not a positive number"),
        ("blip --rate 1e9", "lower --rate"),
        ("flaky --rate 0.001", "no caller arrived"),
        ("flaky --share 25", "is not a share"),
        ("restart --share 50%", "does not apply"),
        ("restart --status 500", "--status does not apply"),
        ("blip --max-errors some", "is not a share"),
        ("blip --clients 5", "--clients does not apply to blip"),
        ("contention --rate 5", "--rate does not apply to contention"),
        ("contention --clients 1 --trials 1 --svg no/such.svg", "cannot save the chart"),
    ],
)
def test_bad_input_names_its_cause(line, complaint):
    Path("faulty.yaml").write_text("defaults: {retry: {max_retires: 1}}")
    Path("routes.yaml").write_text("routes: [{name: orders, match: {prefix: /orders}}]")
    result = run(line)
    assert isinstance(result.exception, SystemExit)
    assert complaint in result.stderr


def test_each_chart_in_the_guide_has_a_command_that_works(monkeypatch):
    monkeypatch.chdir(ROOT / "docs")
    guide = Path("choosing-a-policy.md").read_text()
    commands = re.findall(r"^retry-proxy simulate (.*) --svg (images/\S+)$", guide, re.MULTILINE)
    assert [file for _, file in commands] == re.findall(r"\]\((images/.*?)\)", guide)
    for line, file in commands:
        smaller = "--trials 1" if line.startswith("contention") else "--rate 1 --callers 1"
        assert run(f"{line} {smaller} --json").exit_code == 0, line
        assert Path(file).is_file()
