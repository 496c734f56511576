"""Quiet onnxruntime sessions, on the providers that were asked for."""

import os
from collections.abc import Sequence
from typing import Any, TypeAlias

from policyrunner.policies.errors import UnsupportedError
from policyrunner.tensors.errors import did_you_mean

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # read once, by the import below

import onnxruntime

CPU = "CPUExecutionProvider"
Provider: TypeAlias = str | tuple[str, dict[str, Any]]  # a name, or a name with its options


def check_providers(providers: Sequence[Provider], available: Sequence[str] | None = None) -> None:
    """onnxruntime falls back on the CPU with a warning; we refuse."""
    available = onnxruntime.get_available_providers() if available is None else available
    for provider in providers:
        if (name := provider if isinstance(provider, str) else provider[0]) not in available:
            raise UnsupportedError(
                f"onnxruntime provider {name!r} is not available here (it has {', '.join(available)}); "
                f"install a build and the drivers for it, or {did_you_mean(name, available)}"
            )


def open_session(model: bytes, threads: int = 1, providers: Sequence[Provider] = (CPU,)) -> Any:
    """A session that neither logs nor spins. Raises UnsupportedError with onnxruntime's reason."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.inter_op_num_threads = 1
    options.log_severity_level = 4
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    try:
        session = onnxruntime.InferenceSession(model, options, providers=list(providers), enable_fallback=0)
    except Exception as error:  # onnxruntime's errors have no common base
        raise UnsupportedError(reason(error)) from None
    check_providers(providers, session.get_providers())
    return session


def reason(error: Exception) -> str:
    """onnxruntime's message, on one line and without its prefix."""
    return " ".join(str(error).split(" : ", 3)[-1].split())[:500]
