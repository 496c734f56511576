"""Run trained reinforcement-learning policies from ONNX files.

Names load on first use, so that importing the package costs nothing.
"""

import importlib
import os
from typing import Any

__version__ = "0.1.0"

# onnxruntime reads this once, when it is imported, and otherwise reports usage over the network.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

_HOMES = {
    "PolicyRunnerError": "tensors.errors",
    "PolicyRunnerWarning": "tensors.errors",
    "TensorProxy": "tensors",
    "TensorSpec": "tensors",
    "Binding": "policies.binding",
    "Limits": "policies.limits",
    "Policy": "policies.policy",
    "load": "policies.policy",
    "inspect": "policies.inspection",
    "Agent": "agents.agent",
    "Contract": "agents.contract",
    "check": "agents.checks",
    "pack": "agents.packing",
    "rollout": "envs.rollout",
    "Result": "evaluation.result",
    "evaluate": "evaluation.evaluate",
    "compare": "evaluation.compare",
    "diagnose": "evaluation.diagnose",
    "verify": "evaluation.verify",
    "sweep": "evaluation.sweeps.sweep",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    value = globals()[name] = getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
