"""The critic of each kind of Stable-Baselines3 policy, against its layers in plain numpy."""

import numpy as np
import pytest

import policyrunner as pr
from tests.policies.checkpoints.test_sb3 import (
    IMAGE,
    OBS,
    PIXELS,
    SAC,
    TD3,
    agent,
    nature,
    relu,
    through_nature,
)
from tests.support.sb3 import actor_critic, dense, model_bytes, through, vec_normalize, write_run

RECURRENT = "sb3_contrib.common.recurrent.policies.RecurrentActorCriticPolicy"


def value(weights, x):
    return through(weights, "value_net", np.tanh(through(weights, "mlp_extractor.value_net.0", x)))


def outputs(model, obs):
    plain = agent(model)
    giving = plain.with_outputs()
    assert np.array_equal(giving.act_batch(obs), plain.act_batch(obs))
    assert giving.fingerprint == plain.fingerprint
    return giving.outputs


def test_the_value_is_read_only_on_request_and_sees_the_runs_statistics(tmp_path):
    statistics = vec_normalize(([1, 1, 1], [4, 4, 4]))
    run = write_run(tmp_path, model_bytes(weights := actor_critic()), statistics, normalize=True)
    assert [spec.name for spec in pr.load(run, "numpy").outputs] == ["mean", "log_std"]
    np.testing.assert_allclose(outputs(run, OBS)["value"], value(weights, (OBS - 1) / 2), atol=1e-5)


@pytest.mark.parametrize("is_shared", [True, False])
def test_the_critic_may_have_an_extractor_of_its_own(is_shared):
    weights = actor_critic(5) | nature("features_extractor") | nature("vf_features_extractor")
    model = model_bytes(weights, IMAGE, arguments={"share_features_extractor": is_shared})
    features = through_nature(weights, "vf_" * (not is_shared) + "features_extractor", PIXELS / 255)
    np.testing.assert_allclose(outputs(model, PIXELS)["value"], value(weights, features), atol=1e-5)


def lstm(module):
    layers = {name: dense(f"{module}.{name}", inputs, 16) for name, inputs in {"ih": 3, "hh": 4}.items()}
    return {f"{module}.weight_{name}_l0": both[f"{module}.{name}.weight"] for name, both in layers.items()}


@pytest.mark.parametrize("module", ["lstm_critic", "lstm_actor", "critic"])
def test_a_recurrent_critic_has_its_own_memory_the_actors_or_none(module):
    weights = (
        actor_critic(4) | lstm("lstm_actor") | (dense(module, 3, 4) if module == "critic" else lstm(module))
    )
    giving, (h, c) = agent(model_bytes(weights, policy=RECURRENT)).with_outputs("value"), np.zeros((2, 4))
    for obs in OBS[:3]:
        if module == "critic":
            h = through(weights, module, obs)
        else:
            gates = (weights[f"{module}.weight_ih_l0"] @ obs + weights[f"{module}.weight_hh_l0"] @ h).reshape(
                4, 4
            )
            admit, keep, _, show = 1 / (1 + np.exp(-gates))
            c = keep * c + admit * np.tanh(gates[2])
            h = show * np.tanh(c)
        giving.act(obs)
        np.testing.assert_allclose(giving.outputs["value"][0], value(weights, h), atol=1e-5)


@pytest.mark.parametrize(
    ("policy", "quantiles"), [(SAC, 1), (TD3, 1), ("sb3_contrib.tqc.policies.TQCPolicy", 5)]
)
def test_each_critic_values_the_deterministic_action(policy, quantiles):
    head = "actor.mu.0" if policy == TD3 else "actor.mu"
    weights = dense(head, 3, 2) | ({} if policy == TD3 else dense("actor.log_std", 3, 2))
    expected, both = [], np.hstack([OBS, np.tanh(through(weights, head, OBS))])
    for name in ("critic.qf0", "critic.qf1"):
        weights |= dense(f"{name}.0", 5, 4) | dense(f"{name}.2", 4, quantiles)
        expected.append(through(weights, f"{name}.2", relu(through(weights, f"{name}.0", both))).mean(1))
    found = outputs(model_bytes(weights, policy=policy), OBS)
    np.testing.assert_allclose(found["q_values"], np.transpose(expected), atol=1e-5)


def test_the_critic_of_a_checkpoint_that_has_changed_is_refused(tmp_path):
    (file := tmp_path / "best.zip").write_bytes(model_bytes(actor_critic()))
    loaded = agent(file)
    file.write_bytes(model_bytes(actor_critic() | {"action_net.bias": np.zeros(2, np.float32)}))
    for _ in ("changed", "gone"):
        with pytest.raises(pr.PolicyRunnerError, match="load it again"):
            loaded.with_outputs("value")
        assert list(loaded.with_outputs("mean").outputs) == ["mean"]
        file.unlink(missing_ok=True)
