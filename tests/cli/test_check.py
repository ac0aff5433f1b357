from click.testing import CliRunner

from proxy.cli import main


def check(tmp_path, *texts, options=()):
    paths = [tmp_path / f"{number}.yaml" for number in range(len(texts))]
    for path, text in zip(paths, texts, strict=True):
        if text is not None:
            path.write_text(text)
    return CliRunner().invoke(main, ["check", *map(str, paths), *options])


def test_a_sound_policy_exits_0(tmp_path):
    result = check(tmp_path, "upstream: http://app")
    assert (result.exit_code, result.output) == (0, f"{tmp_path}/0.yaml: ok, 1 route\n")


def test_every_file_is_checked_though_an_earlier_one_is_faulty(tmp_path):
    result = check(tmp_path, "upstrem: http://app", None, "upstream: http://app")
    assert result.exit_code == 1
    assert result.stderr.splitlines() == [
        f"{tmp_path}/0.yaml:1:1: upstrem: unknown key; did you mean upstream?",
        f"{tmp_path}/1.yaml: cannot read the policy: No such file or directory",
    ]
    assert "2.yaml: ok" in result.stdout


def test_a_policy_may_leave_its_upstream_to_the_flag(tmp_path):
    assert check(tmp_path, "listen: 81").exit_code == 1
    assert check(tmp_path, "listen: 81", options=["--upstream", "http://app"]).exit_code == 0
