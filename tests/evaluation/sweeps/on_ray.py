"""The checks on a real two-node cluster. `test_cluster.py` runs this file, in a closed network namespace."""

import os
import shlex
import socket
import subprocess
import threading

import pytest

import policyrunner as pr
from tests.evaluation.sweeps.plans import SWEEP, Pair
from tests.evaluation.workers.jobs import alive, eventually

if [name for _, name in socket.if_nameindex()] != ["lo"] or "TOY_NODE" not in os.environ:
    pytest.skip(
        "Ray probes outside addresses, so it starts only where there are none", allow_module_level=True
    )

NODE = {"num_cpus": 1, "object_store_memory": 80 * 2**20, "include_dashboard": False}


@pytest.fixture(scope="module")
def cluster():
    from ray.cluster_utils import Cluster

    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}  # to notice a lost node
    cluster = Cluster(initialize_head=True, head_node_args={**NODE, "_system_config": quick})
    cluster.add_node(**NODE, env_vars={"TOY_NODE": "second"})
    yield cluster
    cluster.shutdown()


def assert_all_end(pids):
    assert pids
    assert eventually(lambda: not any(map(alive, pids)))


def test_both_nodes_play_files_that_only_the_driver_has(cluster, tmp_path):
    pair = Pair(tmp_path / "files", tmp_path / "faults")
    pair.order("await-both", "die-17")
    (private := tmp_path / "private").mkdir()
    hide = f"mount -t tmpfs tmpfs private && mv files/* private && {shlex.join(SWEEP)} private/plan.toml"
    sweep = f"{hide} --database files/plan.sqlite --ray {cluster.address}"
    subprocess.run(["unshare", "--mount", "sh", "-c", sweep], cwd=tmp_path, check=True, timeout=300)
    assert not [*private.iterdir(), *tmp_path.rglob("*.onnx"), *pair.faults.glob("die-*")]
    assert pair.rows() == pair.undisturbed()
    assert_all_end(pair.pids("head"))
    assert_all_end(pair.pids("second"))


def test_a_killed_driver_and_then_a_lost_node(cluster, tmp_path):
    pair = Pair(tmp_path)
    pair.order("hang-second")
    with subprocess.Popen([*SWEEP, pair.plan, "--ray", cluster.address]) as driver:
        try:
            assert eventually(lambda: (pair.faults / "hanging-second").exists() and pair.rows(), 180)
        finally:
            driver.kill()
    assert_all_end(pair.pids())
    kept = pair.rows()

    def lose_the_node():
        if eventually(lambda: (pair.faults / "hanging-second").exists(), 180):
            cluster.remove_node(*cluster.worker_nodes, allow_graceful=False)

    pair.order("hang-second", "await-both")
    (loser := threading.Thread(target=lose_the_node)).start()
    standings = pr.sweep(pair.plan, ray=cluster.address)
    loser.join()
    assert not cluster.worker_nodes
    assert (standings.played, standings.failures) == (120 - len(kept), [])
    assert pair.rows() == pair.undisturbed()
    assert_all_end(pair.pids())


def test_envs_that_raise_or_hang_are_reported_with_their_seeds(cluster, tmp_path):
    import ray

    pair = Pair(tmp_path, episodes=4, rescore=1, timeout=2)
    ray.init(address=cluster.address)
    with pytest.raises(pr.PolicyRunnerError, match="give ray='auto'"):
        pr.sweep(pair.plan, ray=cluster.address)
    pair.order("raise-2")
    assert ["seed 2, step 0" in entry.failure for entry in pr.sweep(pair.plan, ray="auto").failures] == [
        True
    ] * 2
    pair.order("hang-4")
    (failed,) = pr.sweep(pair.plan, ray="auto").failures
    assert "seed 4 passed the timeout of 2 s" in failed.failure
    assert ray.is_initialized()  # the caller's connection is the caller's to close
    ray.shutdown()
    assert pair.rows() == pair.undisturbed()[:8]
