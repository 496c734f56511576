import importlib.util
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from types import SimpleNamespace

import pytest

import policyrunner as pr
from policyrunner.evaluation.versions import versions
from policyrunner.evaluation.workers import cluster
from tests.evaluation.sweeps.plans import ENVIRONMENT, ROOT, Pair, unshared


@pytest.fixture
def no_ray(monkeypatch):
    """A Ray that cannot be started, so that even a broken guard reaches no network."""
    untouchable = SimpleNamespace(is_initialized=lambda: False, shutdown=lambda: None, init=pytest.fail)
    monkeypatch.setitem(sys.modules, "ray", untouchable)


@pytest.mark.parametrize("address", ["local", "", "auto", "localhost", "http://localhost:1", 6379])
def test_no_address_starts_a_cluster(tmp_path, monkeypatch, no_ray, address):
    monkeypatch.setenv("RAY_ADDRESS", "local")
    with pytest.raises(pr.PolicyRunnerError, match="never starts a cluster"):
        pr.sweep(Pair(tmp_path).plan, ray=address)


def test_an_address_where_nothing_listens_is_refused_at_once(tmp_path, no_ray):
    pair = Pair(tmp_path)
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(pr.PolicyRunnerError, match="cannot connect to a Ray cluster at 127"):
            pr.sweep(pair.plan, ray=f"127.0.0.1:{silent.getsockname()[1]}")
    assert not pair.database.exists()


def test_workers_and_ray_exclude_each_other(tmp_path, no_ray):
    with pytest.raises(pr.PolicyRunnerError, match="either workers or ray"):
        pr.sweep(Pair(tmp_path).plan, ray="auto", workers=2)


def test_a_missing_extra_names_its_install_line(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    with pytest.raises(pr.PolicyRunnerError, match=r"pip install 'policyrunner\[ray\]'"):
        pr.sweep(Pair(tmp_path).plan, ray="auto")


def test_a_node_with_other_packages_refuses_to_play():
    (error,), _ = cluster._play(b"", [0], None, versions() | {"gymnasium": "0.1", "python": "2.7"})
    assert str(error).endswith(
        f"packages: gymnasium is {versions()['gymnasium']} there and 0.1 here; install the same on all"
    )


@pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="ray is not installed")
def test_on_a_real_two_node_cluster():
    """By default Ray probes outside addresses. So it gets these settings, and no network but loopback."""
    closed = unshared(["--net", "--pid", "--fork", "--kill-child", "--mount-proc"], "ip link set lo up")
    closed += ["sh", "-c", '"$@"; exit', "sh"]  # a shell as pid 1 reaps the orphans of killed processes
    with tempfile.TemporaryDirectory(prefix="ray") as home:  # short, since it holds sockets
        Path(home, "ray").mkdir()
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        settings = {
            "HOME": home,
            "RAY_TMPDIR": home,
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled:",
            "RAY_worker_niceness": "0",  # else they starve beside other tests
            "RAY_raylet_start_wait_time_s": "180",
            "RAY_worker_register_timeout_seconds": "180",
            "RAY_memory_monitor_refresh_ms": "0",  # the memory that other tests use is no reason to kill
            "TOY_NODE": "head",
        }
        inherited = {
            key: value for key, value in ENVIRONMENT.items() if not key.startswith(("RAY_", "PYTEST_"))
        }
        file = Path(__file__).with_name("on_ray.py")
        tests = [sys.executable, "-m", "pytest", file, "-x", "--tb=short", f"--basetemp={home}/t"]
        done = subprocess.run(
            [*closed, *tests], cwd=ROOT, env=inherited | settings, capture_output=True, text=True, timeout=500
        )
    assert "10 passed" in done.stdout, done.stdout + done.stderr
