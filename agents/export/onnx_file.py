"""The decision graph as one ONNX file that any runtime drives correctly."""

import dataclasses
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx

from policyrunner.agents.acting.config import AgentConfig
from policyrunner.agents.contract import METADATA_KEY, Action, Contract, HiddenState, Input, Joints, Mask
from policyrunner.agents.decision import Decision, build_decision
from policyrunner.agents.errors import MismatchError
from policyrunner.agents.export.servos import with_servo_metadata, with_servos
from policyrunner.agents.export.trial import compare, describe_dropped
from policyrunner.agents.inference import infer
from policyrunner.agents.spaces import branches, leaves, starts
from policyrunner.policies.backends.ort import open_session
from policyrunner.policies.errors import UnsupportedError
from policyrunner.policies.readers.facts import FACTS_KEY, Facts
from policyrunner.policies.readers.onnx_files import messages_of
from policyrunner.policies.support.files import PathLike, write_file
from policyrunner.tensors import TensorSpec

PRODUCER = "policyrunner"

# A Unix path of two parts or more, or one in a home folder, on a drive or on a share; but no web address.
_LOCAL_PATH = re.compile(
    r"""(^|[\s"'`=,;:({<\[])(\\?/[^/\s]+/|~[/\\]|\.\.?[/\\]|[A-Za-z]:[/\\]|\\\\\w|file:)"""
)

_PATH_KEY = re.compile(r"path|dir|file|folder|checkpoint", re.I)  # under it, a relative path is one too

_BATCHES = (1, 7)  # at which the packed file is compared with its source


@dataclass(frozen=True)
class Packed:
    """A packed model, with its inputs and outputs. `path` is None if it was not written."""

    model: onnx.ModelProto = dataclasses.field(repr=False)
    path: Path | None
    decisions_checked: int
    dropped: tuple[str, ...] = ()  # the source's outputs that it does not give

    @property
    def inputs(self) -> list[TensorSpec]:
        """The packed file's inputs."""
        return [_spec(value) for value in self.model.graph.input]

    @property
    def outputs(self) -> list[TensorSpec]:
        """The packed file's outputs, the action first."""
        return [_spec(value) for value in self.model.graph.output]

    def __str__(self) -> str:
        lines = [
            f"{f'wrote {self.path}' if self.path else 'packed'} ({self.model.ByteSize():,} bytes); "
            f"in onnxruntime it matches the source on {self.decisions_checked} decisions",
            *(f"  in   {spec}" for spec in self.inputs),
            *(f"  out  {spec}" for spec in self.outputs),
        ]
        if any(spec.name == "state_in.0" for spec in self.inputs):
            lines.append("Start each state_in.N at zero, then feed it that agent's last state_out.N.")
        if self.outputs[0].dtype.kind == "i" and all("mask" not in spec.name for spec in self.inputs):
            lines.append("It has no input `mask`; if the env forbids actions, pack with --set mask.use=true.")
        return "\n".join([*lines, *describe_dropped(self.dropped)])

    def to_dict(self) -> dict[str, Any]:
        """What `pack --json` prints."""
        tensors = {
            side: [{"name": spec.name, "dtype": str(spec.dtype), "shape": list(spec.shape)} for spec in specs]
            for side, specs in (("inputs", self.inputs), ("outputs", self.outputs))
        }
        path, size = str(self.path) if self.path else None, self.model.ByteSize()
        checked = {"decisions_checked": self.decisions_checked, "dropped": list(self.dropped)}
        return {"path": path, "bytes": size, **tensors, **checked}


def pack_onnx(config: AgentConfig, masked: bool, path: Path | None, sources: Sequence[PathLike]) -> Packed:
    """Export, compare with the source in plain onnxruntime, and only then write."""
    decision = build_decision(
        config.policy,
        config.contract,
        config.normalization,
        deterministic=True,
        masked=masked,
        watched=False,
        keep=config.keep,
    )
    model, source = _exported(config, decision, masked), config.policy.source
    if not decision.dropped and source.outline.ir_version == model.ir_version and _is_packed(config, masked):
        model = source.proto
    data = model.SerializeToString(deterministic=True)
    session = _session(data, config)
    names = [output.name for output in model.graph.output]
    checked = compare(
        config, masked, lambda feeds: dict(zip(names, session.run(names, feeds), strict=True)), _BATCHES
    )
    if path:
        write_file(path, data, sources)
    return Packed(onnx.ModelProto.FromString(data), path, len(checked), decision.dropped)


def _is_packed(config: AgentConfig, masked: bool) -> bool:
    """Whether the source is a packed file that is driven just as it says, so that there is nothing to add."""
    if config.policy.source.outline.producer_name != PRODUCER or METADATA_KEY not in config.policy.metadata:
        return False
    own = infer(config.policy)
    has_mask = any(fed.role == "mask" for fed in own.inputs.values())
    joints = config.contract.joints
    aside = dict.fromkeys(["mask.use", *(["joints.env"] if joints.env == joints.model else [])])
    same = own.settings() | aside == config.contract.settings() | aside
    return same and config.normalization is None and has_mask == masked


def _exported(config: AgentConfig, decision: Decision, masked: bool) -> onnx.ModelProto:
    model = config.policy.many_rows(decision.model).export()
    for message in messages_of(model):  # where exporters leave stack traces and file names
        for name in ("doc_string", "metadata_props"):
            if hasattr(message, name):
                message.ClearField(name)
        if isinstance(message, onnx.NodeProto):
            message.ClearField("name")
    _drop_paths_in_names(model)
    model.domain = ""
    model.producer_name, model.producer_version, model.graph.name = PRODUCER, "", "policy"
    kept = {key: text for key, text in config.policy.metadata.items() if not _tells_path(key, text)}
    if config.contract.joints.env not in (None, config.contract.joints.model):
        # The file now speaks the env's order, which its old lists do not.
        kept = {key: text for key, text in kept.items() if "joint" not in key.lower()}
    if facts := config.policy.facts:  # its statistics and its decoding are in the graph now
        moments = config.normalization.moments.get("") if config.normalization and facts.env else None
        variances = moments.var.tolist() if moments and moments.var.ndim == 1 else facts.variances
        unmasked = facts.unmasked and not config.contract.mask.use
        still = Facts(trainer=facts.trainer, variances=variances, env=facts.env, unmasked=unmasked)
        kept[FACTS_KEY] = still.to_json()
    kept = with_servo_metadata(kept, config.contract)
    kept[METADATA_KEY] = with_servos(_own_contract(config, decision, masked), config.contract).to_toml()
    onnx.helper.set_model_props(model, kept)
    return model


def _tells_path(key: str, text: str) -> bool:
    is_relative = _PATH_KEY.search(key) and re.search(r"[/\\]", text) and "://" not in text
    return bool(is_relative or _LOCAL_PATH.search(key) or _LOCAL_PATH.search(text))


def _drop_paths_in_names(model: onnx.ModelProto) -> None:
    """Number the inner tensors whose names could be paths."""
    public = {value.name for value in (*model.graph.input, *model.graph.output)}
    numbers: dict[str, int] = {}

    def renamed(name: str) -> str:
        is_plain = name in public or not re.search(r"[/\\]", name)
        return name if is_plain else f"tensor/{numbers.setdefault(name, len(numbers))}"

    for message in messages_of(model.graph):
        if isinstance(message, onnx.NodeProto):
            message.input[:] = [renamed(name) for name in message.input]
            message.output[:] = [renamed(name) for name in message.output]
        elif isinstance(message, onnx.TensorProto | onnx.ValueInfoProto) and message.name:
            message.name = renamed(message.name)


def _own_contract(config: AgentConfig, decision: Decision, masked: bool) -> Contract:
    """How the packed file is driven: everything as it is."""
    normalize = False if config.normalization else None
    observed = [fed for fed in config.contract.inputs.values() if fed.role == "observation"]
    runs = {(fed.keys or ("",))[0]: fed.joints_at for fed in observed if len(fed.keys or ()) < 2}
    hidden: HiddenState | None = (
        "constant" if any(fed.hidden_state == "constant" for fed in observed) else None
    )
    inputs = {}
    for key, name in decision.observations.items():
        keys = (key,) if key else None
        inputs[name] = Input(
            role="observation", keys=keys, normalize=normalize, joints_at=runs.get(key), hidden_state=hidden
        )
    inputs |= {"mask": Input(role="mask")} if masked else {}
    inputs |= {spec.name: Input(role="constant") for spec in decision.passed}
    for number in range(len(decision.states)):
        inputs[f"state_in.{number}"] = Input(role="memory", output=f"state_out.{number}")
    action = {}
    for key, leaf in leaves(config.action_space).items():
        includes_start = True if branches(leaf) and starts(leaf).any() else None
        action[key] = Action(output=decision.actions[key], decode="as_is", includes_start=includes_start)
    return Contract(
        observation_space=config.observation_space,
        action_space=config.action_space,
        inputs=inputs,
        action=action,
        joints=Joints(model=config.contract.joints.env or config.contract.joints.model),
        mask=Mask(use=False if config.contract.mask.use is False else None, key=config.contract.mask.key),
    )


def _spec(value: onnx.ValueInfoProto) -> TensorSpec:
    kind = value.type.tensor_type
    dims = [dim.dim_param or dim.dim_value for dim in kind.shape.dim]
    return TensorSpec(value.name, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type), dims)


def _session(data: bytes, config: AgentConfig) -> Any:
    try:
        return open_session(data)
    except UnsupportedError as error:
        problem = f"plain onnxruntime refuses the packed model ({error})"
        problem += "; drive the source with pr.Agent instead"
        raise MismatchError(config.policy.name, [problem]) from None
