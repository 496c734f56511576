"""Real faults: nothing is lost, doubled or left running, and resuming gives the undisturbed rows."""

import os
import shlex
import signal
import subprocess
import sys

import pytest

import policyrunner as pr
from tests.evaluation.sweeps.plans import ENVIRONMENT, SWEEP, Pair, unshared
from tests.evaluation.workers.jobs import alive, eventually

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="looks at processes through /proc")


def assert_resumes(pair):
    """Some rows were kept, all of them right, and exactly the others are played."""
    kept, whole = pair.rows(), pair.undisturbed()
    assert set() < set(kept) < set(whole)
    assert eventually(lambda: not any(alive(pid) for pid in pair.pids() if pid != os.getpid()))
    pair.order()
    standings = pr.sweep(pair.plan)
    assert (standings.played, standings.failures) == (len(whole) - len(kept), [])
    assert pair.rows() == whole


@pytest.mark.parametrize(
    ("sent", "workers", "code"), [(signal.SIGKILL, 2, -9), (signal.SIGINT, 2, 130), (signal.SIGINT, 1, 130)]
)
def test_a_driver_that_is_killed_or_interrupted(tmp_path, sent, workers, code):
    pair = Pair(tmp_path)
    pair.order("hang-60")  # one of the winner's fresh seeds
    with subprocess.Popen(
        [*SWEEP, pair.plan, "--workers", str(workers)],
        env=ENVIRONMENT,
        stderr=subprocess.PIPE,
        text=True,
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background shell ignores it
    ) as driver:
        try:
            assert eventually(lambda: (pair.faults / "hanging-local").exists(), 180)
            committed = pair.rows()
            (os.killpg if sent == signal.SIGINT else os.kill)(driver.pid, sent)  # Ctrl-C goes to the group
            said = driver.communicate(timeout=60)[1]
        finally:
            driver.kill()
    assert driver.returncode == code
    assert said == (
        "" if code < 0 else "interrupted; the finished episodes are stored, and the same command resumes\n"
    )
    assert len(committed) >= 80
    assert set(committed) <= set(pair.rows())
    assert_resumes(pair)


def test_a_killed_worker_costs_nothing(tmp_path):
    pair = Pair(tmp_path)
    pair.order("die-17")
    standings = pr.sweep(pair.plan, workers=2)
    assert not (pair.faults / "die-17").exists()
    assert (standings.played, standings.failures) == (120, [])
    assert pair.rows() == pair.undisturbed()
    assert not any(map(alive, pair.pids()))


@pytest.mark.parametrize("workers", [1, 2])
def test_an_env_that_raises_is_reported_with_its_seed(tmp_path, workers):
    pair = Pair(tmp_path)
    pair.order("raise-37")
    standings = pr.sweep(pair.plan, workers=workers)
    assert [entry.model for entry in standings.failures] == ["a.onnx", "b.onnx"]
    assert all(
        "seed 37, step 0" in entry.failure and "toy broke" in entry.failure for entry in standings.failures
    )
    assert not standings.winners
    assert_resumes(pair)


def test_an_env_that_hangs_is_reported_with_its_seed(tmp_path):
    pair = Pair(tmp_path, episodes=4, timeout=1.5)
    pair.order("hang-6")
    (failed,) = (standings := pr.sweep(pair.plan)).failures
    assert "seed 6 passed the timeout of 1.5 s" in failed.failure
    assert standings.winners[0].fresh is None
    assert_resumes(pair)


def test_a_full_disk(tmp_path):
    pair, disk = Pair(tmp_path), tmp_path / "disk"
    disk.mkdir()
    mounted = unshared(["--mount"], f"mount -t tmpfs -o size=200k tmpfs {shlex.quote(str(disk))}")
    sweep = [*SWEEP, pair.plan, "--workers", "2", "--database", disk / pair.database.name]
    keep_the_files = ["sh", "-c", '"$@"; code=$?; cp disk/* .; exit $code', "sh"]
    done = subprocess.run(
        [*mounted, *keep_the_files, *sweep], cwd=tmp_path, env=ENVIRONMENT, capture_output=True, text=True
    )
    assert done.returncode == 2
    assert done.stderr.endswith(
        "disk is full; every stored episode is safe; free some space and run again to resume\n"
    )
    assert_resumes(pair)


def test_two_sweeps_at_once_share_one_new_database(tmp_path):
    pair = Pair(tmp_path)
    pair.order("await-both")
    sweeps = [
        subprocess.Popen([*SWEEP, pair.plan, "--workers", "1"], env={**ENVIRONMENT, "TOY_NODE": name})
        for name in ("one", "other")
    ]
    try:
        assert [sweep.wait(180) for sweep in sweeps] == [0, 0]
    finally:
        for sweep in sweeps:
            sweep.kill()
    assert pair.rows() == pair.undisturbed()
