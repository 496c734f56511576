"""Each family's way from the features to an action: the graph's outputs, and how they are decoded."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import onnx_ir as ir

from policyrunner.policies.errors import ModelError
from policyrunner.policies.readers.checkpoints.sb3.network import Network, width
from policyrunner.policies.readers.checkpoints.sb3.saved import Family
from policyrunner.policies.readers.checkpoints.sb3.spaces import EXPORT

_LOG_STD_RANGE = (-20.0, 2.0)  # of SAC and its kin
_SDE_EPSILON = 1e-6
# Critics, target networks, second names of the actor's extractor, and an unused extractor for noise.
_ASIDE = re.compile(
    r"((critic|actor|q_net|quantile_net)_target|critic|lstm_critic|(mlp_extractor\.)?value_net"
    r"|(pi|vf)_features_extractor|sde_features_extractor)\."
)


class Trunk(NamedTuple):
    """What an actor-critic's critic may share."""

    features: ir.Value
    remembered: ir.Value  # the features after any LSTM


class Actor(NamedTuple):
    """What the graph gives."""

    outputs: dict[str, ir.Value]
    action: dict[str, Any]  # the contract's `action`
    trunk: Trunk | None = None


def build_actor(net: Network) -> Actor:
    """Add the policy's nodes, and refuse a tensor that is neither among them nor known to stand aside."""
    actor = _FAMILIES[net.saved.family](net)
    if left := [key for key in net.weights if key not in net.used and not _ASIDE.match(key)]:
        raise ModelError(
            f"the tensor {left[0]!r:.200} is no part of the trainer's own {net.saved.family} policy; {EXPORT}"
        )
    return actor


def _actor_critic(net: Network) -> Actor:
    features = net.features("features_extractor")
    is_recurrent = net.saved.family == "RecurrentPPO"
    latent, memory = net.lstm(features, "lstm_actor") if is_recurrent else (features, {})
    return _policy_head(net, features, latent, memory)._replace(trunk=Trunk(features, latent))


def _policy_head(net: Network, features: ir.Value, latent: ir.Value, memory: dict[str, ir.Value]) -> Actor:
    saved, acted = net.saved, net.saved.acted
    latent = net.mlp(net.mlp(latent, "mlp_extractor.shared_net"), "mlp_extractor.policy_net")
    if acted.kind != "Box":
        # With masks, each switch of a MultiBinary is a choice of two.
        is_switches = acted.kind == "MultiBinary" and saved.family != "MaskablePPO"
        logits = net.dense(latent, "action_net", sum(acted.choices) or acted.size * (1 if is_switches else 2))
        action = {"output": "logits", "decode": "threshold" if is_switches else "argmax", "scores": "logits"}
        return Actor({"logits": logits, **memory}, action)
    mean, is_squashed = net.dense(latent, "action_net", acted.size), saved.flag("squash_output", False)
    if net.array("log_std").ndim == 2:
        std = _sde_std(net, "", features, latent)
        return _gaussian(mean, "tanh" if is_squashed else "clip", "std", std, **memory)
    net.sized("log_std", acted.size)
    # Old releases took `squash_output` without gSDE, and then rescaled what nothing had squashed.
    return _gaussian(mean, "rescale" if is_squashed else "clip", "log_std", net.weight("log_std"), **memory)


def _soft_actor(net: Network) -> Actor:
    size = _require(net, "Box")
    features = net.features("actor.features_extractor")
    latent = net.mlp(features, "actor.latent_pi")
    if net.has("actor.mu.0"):
        limit = net.saved.number("clip_mean", 2.0)
        mean = net.op("Clip", net.dense(latent, "actor.mu.0", size), -limit, limit)
    else:
        mean = net.dense(latent, "actor.mu", size)
    if not net.has("actor.log_std"):
        return _gaussian(mean, "tanh", "std", _sde_std(net, "actor.", features, latent))
    log_std = net.op("Clip", net.dense(latent, "actor.log_std", size), *_LOG_STD_RANGE)
    return _gaussian(mean, "tanh", "log_std", log_std)


def _gaussian(mean: ir.Value, decode: str, kind: str, spread: ir.Value, **memory: ir.Value) -> Actor:
    return Actor({"mean": mean, kind: spread, **memory}, {"output": "mean", "decode": decode, kind: kind})


def _sde_std(net: Network, owner: str, features: ir.Value, latent: ir.Value) -> ir.Value:
    """gSDE's noise is the latent vector times a random matrix, and so is normal with this deviation."""
    saved, key, own = net.saved, f"{owner}log_std", f"{owner}sde_features_extractor"
    if net.has(f"{own}.0") or (
        isinstance(saved.arguments.get("sde_net_arch"), list) and saved.is_before(1, 3)
    ):
        latent = net.mlp(features, own)
    if net.sized(key, width(latent), None)[1] != 1:
        net.sized(key, None, saved.acted.size)
    log_std = np.broadcast_to(net.array(key), (width(latent), saved.acted.size)).astype(np.float64)
    with np.errstate(all="ignore"):
        std = np.exp(log_std)
        if saved.flag("use_expln", False):
            std = np.where(log_std > 0, np.log1p(log_std + _SDE_EPSILON) + 1, std)
        variances = net.constant(std**2, np.float32, f"{key}.variance")
    variance = net.op("MatMul", net.op("Mul", latent, latent), variances)
    return net.op("Sqrt", net.op("Add", variance, _SDE_EPSILON))


def _deterministic_actor(net: Network) -> Actor:
    mean = _head(net, net.features("actor.features_extractor"), "actor.mu", _require(net, "Box"))
    return Actor({"mean": mean}, {"output": "mean", "decode": "tanh"})


def _q_network(net: Network) -> Actor:
    choices, module = _require(net, "Discrete"), "q_net" if net.saved.family == "DQN" else "quantile_net"
    features = net.features(f"{module}.features_extractor")
    quantiles = 1 if module == "q_net" else int(net.saved.number("n_quantiles", 200))
    values = _head(net, features, f"{module}.{module}", quantiles * choices)
    if quantiles > 1:
        by_quantile = net.op("Reshape", values, np.array([0, quantiles, choices], np.int64))
        values = net.op("ReduceMean", by_quantile, np.array([1], np.int64), keepdims=0)
    action: dict[str, Any] = {"output": "q_values", "decode": "argmax", "scores": "values"}
    if isinstance(rate := net.saved.attributes.get("exploration_rate"), int | float) and 0 <= rate <= 1:
        action["explore"] = float(rate)
    return Actor({"q_values": values}, action)


def _random_search(net: Network) -> Actor:
    saved, size = net.saved, _require(net, "Box", "Discrete")
    features = net.features("features_extractor")
    if net.has("action_net"):  # a linear policy from before 1.7
        output = net.dense(features, "action_net", size)
    else:
        output = _head(net, features, "action_net", size)
    if saved.acted.kind == "Discrete":
        return Actor({"scores": output}, {"output": "scores", "decode": "argmax", "scores": "values"})
    is_squashed = saved.flag("squash_output", not saved.is_linear)
    if not is_squashed and not saved.is_linear and saved.is_before(1, 7):  # it only left out the rescaling
        output = net.op("Tanh", output)
    return Actor({"mean": output}, {"output": "mean", "decode": "tanh" if is_squashed else "clip"})


def _head(net: Network, features: ir.Value, module: str, size: int) -> ir.Value:
    output = net.mlp(features, module, has_head=True)
    if width(output) != size:
        raise ModelError(
            f"{module} gives {width(output)} numbers, but its action space calls for {size}; "
            f"if the network was changed by hand, {EXPORT}"
        )
    return output


def _require(net: Network, *kinds: str) -> int:
    """The numbers that the action space takes, which must be of one of these kinds."""
    if (acted := net.saved.acted).kind not in kinds:
        raise ModelError(f"the trainer's own {net.saved.family} cannot act in a {acted.kind}; {EXPORT}")
    return sum(acted.choices) or acted.size


_FAMILIES: dict[Family, Callable[[Network], Actor]] = {
    "PPO": _actor_critic,
    "MaskablePPO": _actor_critic,
    "RecurrentPPO": _actor_critic,
    "SAC": _soft_actor,
    "TQC": _soft_actor,
    "CrossQ": _soft_actor,
    "TD3": _deterministic_actor,
    "DQN": _q_network,
    "QR-DQN": _q_network,
    "ARS": _random_search,
}
