import pytest

from policyrunner import PolicyRunnerError
from policyrunner.evaluation.sweeps.patterns import find, portable


def found(folder, pattern, *files):
    for file in files:
        (folder / file).parent.mkdir(parents=True, exist_ok=True)
        (folder / file).touch()
    return find(portable(pattern), folder)


def test_fields_are_read_and_files_come_in_natural_order(tmp_path):
    files = ["ppo/s1/m_900.onnx", "ppo/s1/m_1000.onnx", "ppo/s1/m_best.onnx", "ppo/s1/m_5.onnx.data"]
    first, second = found(tmp_path, r"{algo}\s{run}\m_{step}.onnx", *files)
    assert (first.name, second.name) == tuple(files[:2])
    assert first.path == tmp_path / files[0]
    assert first.family == second.family == "ppo/s{run}/m_{step}.onnx"
    folder = (tmp_path / "ppo/s1").as_posix()
    assert first.fields == {"algo": "ppo", "run": "1", "step": "900", "stem": "m_900", "dir": folder}


@pytest.mark.parametrize("pattern", ["*{step}.onnx", "{name}{step}.onnx", "**/*-{step}*"])
def test_a_wildcard_takes_no_digit_of_the_step(tmp_path, pattern):
    (match,) = found(tmp_path, pattern, "Walker-12345.onnx")
    assert match.fields["step"] == "12345"


def test_a_field_used_twice_must_agree_and_stays_open_in_both_places(tmp_path):
    (match,) = found(tmp_path, "{run}/{run}.onnx", "a/a.onnx", "a/b.onnx")
    assert (match.name, match.family) == ("a/a.onnx", "{run}/{run}.onnx")


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("**/*.onnx", ["a.onnx", "é b/[1].onnx", "é b/c/d.onnx"]),
        ("./[a-c].onnx", ["a.onnx"]),
        ("?.onnx", ["a.onnx"]),
        ("é b/[1].onnx", ["é b/[1].onnx"]),
        ("*", ["a.onnx"]),
    ],
)
def test_globs_work_in_a_folder_whose_own_name_looks_like_one(tmp_path, pattern, names):
    matches = found(tmp_path / "[x]{y}*", pattern, "a.onnx", "é b/[1].onnx", "é b/c/d.onnx")
    assert [match.name for match in matches] == names


def test_paths_may_start_at_home_at_the_root_or_above_the_plan(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (tmp_path / "a.onnx").touch()
    for pattern in ("~/*.onnx", "~\\a.onnx", f"{tmp_path}/*.onnx", "../*.onnx"):
        assert [match.path for match in found(tmp_path / "plans", pattern, "p.toml")] == [tmp_path / "a.onnx"]


@pytest.mark.parametrize(
    ("pattern", "message"),
    [("runs\new.onnx", "single quotes"), ("{stem}.onnx", "something else"), ("*a" * 20, "use fewer")],
)
def test_refusals(tmp_path, pattern, message):
    with pytest.raises(PolicyRunnerError, match=message):
        found(tmp_path, pattern)
