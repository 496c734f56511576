"""`pack`: the decision graph in a form that runs without us."""

import os
from collections.abc import Sequence
from typing import Any

from policyrunner.agents.acting.config import AgentConfig
from policyrunner.agents.contract.settings import ContractLike, contract_files
from policyrunner.agents.decision import takes_mask
from policyrunner.agents.decision.outputs import output_names
from policyrunner.agents.export.c_files import PackedC, pack_c
from policyrunner.agents.export.onnx_file import Packed, pack_onnx
from policyrunner.agents.spaces import Space
from policyrunner.policies.backends.registry import BackendLike
from policyrunner.policies.policy import ModelLike
from policyrunner.policies.support.files import PathLike, check_output
from policyrunner.tensors.errors import UsageError

__all__ = ["Packed", "PackedC", "pack"]


def pack(
    policy: ModelLike,
    env: Any = None,
    output: PathLike | None = None,
    *,
    observation_space: Space | None = None,
    action_space: Space | None = None,
    backend: BackendLike = "onnxruntime",
    normalize: object = None,
    contract: ContractLike = None,
    keep: Sequence[str] = (),
) -> Packed | PackedC:
    """Write a policy that takes raw observations and gives final, deterministic actions: as ONNX, or as C.

    The ONNX file takes `obs` (or `obs.KEY`), `mask` and `state_in.N`, and gives `action` (or `action.KEY`),
    then `state_out.N`, all with a free batch axis. An `output` that ends in `.c` is C source instead, with a
    header beside it, and gives the very bits of the `native` backend.

    There is a `mask` where the model has one, or with the setting `mask.use=true`. `keep` names outputs of
    the model to give as well. The other arguments are `Agent`'s; `backend` runs the source for comparison.

        pr.pack("ppo.onnx", "HalfCheetah-v5", "cheetah.onnx", normalize="vecnormalize.pkl")
        pr.pack("ppo.onnx", "HalfCheetah-v5", "cheetah.c", normalize="vecnormalize.pkl")
    """
    spaces = observation_space, action_space
    config = AgentConfig(policy, env, spaces, backend, normalize, contract, True, output_names(keep, "keep"))
    statistics = [normalize] if isinstance(normalize, str | os.PathLike) else []
    sources = [*config.policy.files, *statistics, *contract_files(contract)]
    sources += config.robot_facts.paths if config.robot_facts else []
    path = None if output is None else check_output(output, sources)
    if path and path.suffix.lower() in (".h", ".hh", ".hpp", ".cc", ".cpp", ".cxx", ".ino"):
        raise UsageError(f"{path}: for C or C++, name it {path.stem}.c; the header is written beside that")
    if path and path.suffix.lower() == ".c":
        return pack_c(config, _wants_mask_input(config), path, sources)
    return pack_onnx(config, _wants_mask_input(config), path, sources)


def _wants_mask_input(config: AgentConfig) -> bool:
    contract = config.contract
    asked = config.overrides.mask.use or any(fed.role == "mask" for fed in contract.inputs.values())
    return asked and takes_mask(contract) and contract.mask.key is None
