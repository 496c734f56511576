"""The checks on a real two-node cluster. `test_cluster.py` runs this file, in a closed network namespace."""

import contextlib
import functools
import json
import os
import shlex
import signal
import socket
import subprocess
import threading

import pytest

import policyrunner as pr
from policyrunner.evaluation.workers.cluster import connected
from tests.evaluation.games import Duel, fighter
from tests.evaluation.sweeps import toy
from tests.evaluation.sweeps.plans import SWEEP, Pair, returns
from tests.evaluation.toys import Echo, echo
from tests.evaluation.workers.jobs import alive, eventually
from tests.support import cli
from tests.support.declaring import declaring

if [name for _, name in socket.if_nameindex()] != ["lo"] or "TOY_NODE" not in os.environ:
    pytest.skip(
        "Ray probes outside addresses, so it starts only where there are none", allow_module_level=True
    )

NODE = {
    "num_cpus": 1,
    "object_store_memory": 80 * 2**20,
    "include_dashboard": False,
    "include_log_monitor": False,
}


@pytest.fixture(scope="module")
def head():
    from ray.cluster_utils import Cluster

    quick = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500}  # to notice a lost node
    cluster = Cluster(
        initialize_head=True, head_node_args={**NODE, "no_monitor": True, "_system_config": quick}
    )
    yield cluster
    cluster.shutdown()


@pytest.fixture(scope="module")
def cluster(head, connection):
    """The second node joins after we connect, or an older Ray might attach us to the node that is lost."""
    head.add_node(**NODE, env_vars={"TOY_NODE": "second"})
    return head


def assert_all_end(pids):
    assert pids
    assert eventually(lambda: not any(map(alive, pids)))


@pytest.fixture(scope="module")
def connection(head):
    """Ray starts workers for each connection, which is most of the time that these checks take."""
    with contextlib.ExitStack() as stack:
        handler = signal.getsignal(signal.SIGTERM)
        stack.enter_context(connected(head.address))
        assert signal.getsignal(signal.SIGTERM) is handler
        yield stack


@pytest.fixture(scope="module")
def resumed(tmp_path_factory):
    return Pair(tmp_path_factory.mktemp("files"), tmp_path_factory.mktemp("faults"))


def test_both_nodes_play_files_that_only_the_driver_has_until_it_is_killed(cluster, resumed, tmp_path):
    resumed.order("await-both", "hang-second")
    files, sweep = shlex.quote(str(resumed.folder)), shlex.join(SWEEP)
    steps = [
        f"tar -cf kept.tar -C {files} . && rm {files}/*",
        "mkdir private && mount -t tmpfs tmpfs private && tar -xf kept.tar -C private",
        f"exec {sweep} private/plan.toml --database {files}/plan.sqlite --ray {cluster.address}",
    ]
    with subprocess.Popen(["unshare", "--mount", "sh", "-c", " && ".join(steps)], cwd=tmp_path) as driver:
        try:
            assert eventually(lambda: (resumed.faults / "hanging-second").exists() and resumed.rows(), 240)
            assert not [*tmp_path.rglob("*.onnx"), *resumed.folder.glob("*.onnx")]
        finally:
            driver.kill()
    assert_all_end(resumed.pids("head"))
    assert_all_end(resumed.pids("second"))
    assert set(resumed.rows()) < set(resumed.undisturbed())
    subprocess.run(["tar", "-xf", tmp_path / "kept.tar", "-C", resumed.folder], check=True)


def test_two_nodes_give_the_rows_of_one_worker_even_if_a_process_dies(cluster, connection, tmp_path):
    pair = Pair(tmp_path)
    with pytest.raises(pr.PolicyRunnerError, match="give ray='auto'"):
        pr.sweep(pair.plan, ray=cluster.address)
    pair.order("await-both", "die-17")
    assert pr.sweep(pair.plan, ray="auto").played == 120
    assert pair.rows() == pair.undisturbed()
    assert not (pair.faults / "die-17").exists()


def test_a_node_makes_the_env_that_a_checkpoint_declares(connection):
    model = declaring("Pendulum-v0", 8, "time_feature", ("frame_stack", {"size": 2}), g=5.0)
    options = {"episodes": 2, "max_steps": 5, "backend": "numpy"}
    assert pr.evaluate(model, ray="auto", **options) == pr.evaluate(model, **options)


@pytest.mark.parametrize("policy", ["random", lambda obs, rng: rng.integers(2)])
def test_a_node_plays_a_baseline(connection, policy):
    assert pr.evaluate(policy, "CartPole-v1", 4, ray="auto") == pr.evaluate(policy, "CartPole-v1", 4)


def test_a_study_on_the_cluster_gives_the_answer_of_one_process(connection):
    for ask in (
        functools.partial(pr.robustness, echo(), Echo, 3, noise=0.1, delay=1),
        functools.partial(pr.tournament, {"strong": fighter(1), "chance": "random"}, Duel, 3),
    ):
        assert str(ask(backend="numpy", ray="auto")) == str(ask(backend="numpy"))


def test_eval_plays_on_both_nodes(connection, tmp_path):
    pair = Pair(tmp_path)
    arguments = ["eval", tmp_path / "a.onnx", "--env", toy.ID, "--env-kwarg", f"faults={pair.faults}"]
    pair.order("await-both")
    done = cli.run(*arguments, "--backend", "numpy", "--ray", "auto", "--json")
    assert json.loads(done.out)["returns"] == returns(range(100), 1)
    halved = ["--env-kwarg", "gain=2", "--wrapper", f"{toy.__name__}:PayAction"]
    done = cli.run(*arguments, *halved, "--backend", "numpy", "--ray", "auto", "--episodes", 3, "--json")
    assert "PayAction changes rewards" in json.loads(done.out)["notes"][0]
    pair.order("raise-2")
    done = cli.run(*arguments, "--backend", "numpy", "--ray", "auto", "--episodes", 3)
    assert (done.code, "seed 2, step 0" in done.err) == (2, True)


def test_an_env_that_hangs_is_reported_with_its_seed(connection, tmp_path):
    pair = Pair(tmp_path, episodes=4, rescore=1, timeout=2)
    pair.order("hang-4")
    (failed,) = pr.sweep(pair.plan, ray="auto").failures
    assert "seed 4 passed the timeout of 2 s" in failed.failure
    assert pair.rows() == pair.undisturbed()[:8]


def test_the_killed_sweep_resumes_although_a_node_is_lost(cluster, connection, resumed):
    def lose_the_node():
        if eventually(lambda: (resumed.faults / "hanging-second").exists(), 240):
            cluster.remove_node(*cluster.worker_nodes, allow_graceful=False)

    kept = resumed.rows()
    resumed.order("hang-second", "await-both")
    (loser := threading.Thread(target=lose_the_node)).start()
    standings = pr.sweep(resumed.plan, ray="auto")
    loser.join()
    assert not cluster.worker_nodes
    assert (standings.played, standings.failures) == (120 - len(kept), [])
    assert resumed.rows() == resumed.undisturbed()


def test_a_task_that_ray_kills_for_memory_is_given_up(cluster, connection, resumed, tmp_path, monkeypatch):
    import ray

    monkeypatch.setattr("policyrunner.evaluation.workers.cluster._PAUSES", (0, 0))
    ray.get(ray.util.placement_group([{"CPU": 1}]).ready())  # takes the head's only CPU
    always_full = {"RAY_memory_monitor_refresh_ms": "100", "RAY_memory_usage_threshold": "0.001"}
    cluster.add_node(**NODE, env_vars=always_full)
    pair = Pair(tmp_path)
    pair.order("hang-0")
    with pytest.raises(pr.PolicyRunnerError, match=r"3 times, .* killed by Ray for want of memory"):
        pr.evaluate(tmp_path / "a.onnx", toy.ID, 1, env_kwargs={"faults": str(pair.faults)}, ray="auto")
    connection.close()
    assert_all_end(resumed.pids())
