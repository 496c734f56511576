"""Each family's critic, which joins the graph only for those who ask for its outputs."""

import itertools

import numpy as np
import onnx_ir as ir

from policyrunner.policies.readers.checkpoints.sb3.actors import Actor
from policyrunner.policies.readers.checkpoints.sb3.network import Network


def has_critic(net: Network) -> bool:
    """Whether the weights hold one that we can follow."""
    if net.saved.family.endswith("PPO"):
        return net.has("value_net")
    return net.saved.family in ("SAC", "TD3", "TQC") and net.has("critic.qf0.0")


def build_critic(net: Network, actor: Actor) -> dict[str, ir.Value]:
    """Add the critic's nodes to the actor's; returns its outputs."""
    return _state_value(net, actor) if net.saved.family.endswith("PPO") else _action_values(net, actor)


def _state_value(net: Network, actor: Actor) -> dict[str, ir.Value]:
    assert actor.trunk is not None
    latent, memory = actor.trunk.features, dict[str, ir.Value]()
    if not net.saved.flag("share_features_extractor", True):
        latent = net.features("vf_features_extractor")
    if "lstm_critic.weight_hh_l0" in net.weights:
        latent, memory = net.lstm(latent, "lstm_critic", "critic_")
    elif net.has("critic"):
        latent = net.dense(latent, "critic")
    elif net.saved.family == "RecurrentPPO":
        latent = actor.trunk.remembered
    latent = net.mlp(net.mlp(latent, "mlp_extractor.shared_net"), "mlp_extractor.value_net")
    return {"value": net.dense(latent, "value_net", 1), **memory}


def _action_values(net: Network, actor: Actor) -> dict[str, ir.Value]:
    """What each critic expects of the deterministic action, which it takes before any rescaling."""
    action = net.op("Tanh", actor.outputs["mean"])
    both = net.op("Concat", net.features("critic.features_extractor"), action, axis=1)
    modules = itertools.takewhile(
        lambda name: net.has(f"{name}.0"), map("critic.qf{}".format, itertools.count())
    )
    by_quantile = [net.mlp(both, module, has_head=True) for module in modules]  # only TQC has several
    values = [net.op("ReduceMean", each, np.array([1], np.int64)) for each in by_quantile]
    return {"q_values": net.op("Concat", *values, axis=1)}
