"""Models that are still in memory, as during training. Each saves a copy of itself, which is then read.

torch is never imported here: whoever has one of its modules has imported it.
"""

import contextlib
import copy
import io
import pickle
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol, TypeAlias

import onnx

from policyrunner.policies.errors import LimitError, ModelError, UnsupportedError
from policyrunner.policies.limits import Limits
from policyrunner.tensors.errors import UsageError


class Algorithm(Protocol):
    """A model of Stable-Baselines3 or sb3-contrib."""

    def get_vec_normalize_env(self) -> Any:
        """Its VecNormalize, if it has one."""


class Module(Protocol):
    """A `torch.nn.Module`."""

    def modules(self) -> Iterator[Any]:
        """Itself, and all that it holds."""


Live: TypeAlias = Algorithm | Module


def is_live(model: object) -> bool:
    """Whether `read_live` takes it."""
    return _is_algorithm(model) or _is_module(model)


def _is_algorithm(model: object) -> bool:
    return not isinstance(model, type) and all(
        hasattr(model, each) for each in ("save", "get_vec_normalize_env")
    )


def _is_module(model: object) -> bool:
    return (torch := sys.modules.get("torch")) is not None and isinstance(model, torch.nn.Module)


def read_live(
    model: Any, limits: Limits
) -> tuple[str, onnx.ModelProto, Callable[[], onnx.ModelProto] | None]:
    """A name for a live model, its graph as of now, and what gives that graph with a critic, if it has one.

    The model is left as it was.
    """
    name = f"<{type(model).__name__}>"
    if _is_algorithm(model):
        saved = _save_algorithm(model, name, limits)
        proto, has_critic = saved.read()
        return name, proto, saved.with_critic if has_critic else None
    if _is_module(model):
        return name, _read_module(sys.modules["torch"], model, name, limits), None
    hint = "; save a state dict with torch.save, and give the file" if isinstance(model, dict) else ""
    hint = f"; give an instance of {model.__name__}" if isinstance(model, type) else hint
    raise UsageError(
        "a policy is a path, bytes, a ModelProto, a Policy, a Stable-Baselines3 model or a torch module, "
        f"not a {type(model).__name__}{hint or '; save it, or export it to ONNX (docs/exporters)'}"
    )


@dataclass(frozen=True)
class _SavedAlgorithm:
    """A Stable-Baselines3 model as it was at one time: its zip, and any VecNormalize with its frames."""

    name: str
    limits: Limits
    archive: bytes = field(repr=False)
    statistics: bytes | None = field(repr=False)
    frames: int

    def read(self, *, critic: bool = False) -> tuple[onnx.ModelProto, bool]:
        """Its graph, and whether that leaves a critic out."""
        from policyrunner.policies.readers.checkpoints import declared
        from policyrunner.policies.readers.checkpoints.given import Given
        from policyrunner.policies.readers.checkpoints.sb3.archive import read_model
        from policyrunner.policies.readers.checkpoints.sb3.statistics import with_statistics

        if (found := read_model(Given(self.name, self.archive, self.limits, critic=critic))) is None:
            raise ModelError(
                f"{self.name}: its `save` writes no Stable-Baselines3 zip; export it to ONNX (docs/exporters)"
            )
        read, saved = found
        if self.statistics is not None:
            about = f"{self.name}, its VecNormalize"
            read = with_statistics(read, saved, self.statistics, about, self.frames, self.limits)
        return declared(read).model, read.has_critic

    def with_critic(self) -> onnx.ModelProto:
        return self.read(critic=True)[0]


def _save_algorithm(model: Any, name: str, limits: Limits) -> _SavedAlgorithm:
    saved, normalizer = io.BytesIO(), model.get_vec_normalize_env()
    try:
        model.save(saved)
        statistics = None if normalizer is None else pickle.dumps(normalizer)  # as its own `save` does
    except Exception as error:
        raise ModelError(
            f"{name}: it cannot save itself ({_cause(error)}); make `model.save` work"
        ) from error
    frames = 1 if normalizer is None else _frames_after(normalizer, model.get_env())
    return _SavedAlgorithm(name, limits, saved.getvalue(), statistics, frames)


def _frames_after(normalizer: Any, env: Any) -> int:
    """How many normalised frames the wrappers around a VecNormalize stack."""
    frames = 1
    while env is not None and env is not normalizer:
        stack = vars(env).get("stacked_obs", vars(env).get("stackedobs"))  # renamed in 1.8
        frames, env = frames * getattr(stack, "n_stack", 1), vars(env).get("venv")
    return frames


def _read_module(torch: Any, module: Any, name: str, limits: Limits) -> onnx.ModelProto:
    """By its script, which keeps its branches and its memory; failing that, by a trace."""
    from policyrunner.policies.readers.checkpoints import read_checkpoint
    from policyrunner.policies.readers.checkpoints.given import Given

    if any(kind.__module__ == "stable_baselines3.common.policies" for kind in type(module).__mro__):
        raise UsageError(f"{name}: this is a part of a Stable-Baselines3 model; give the model itself")
    is_compiled = isinstance(module, torch.jit.ScriptModule)
    if not is_compiled and type(module).forward is torch.nn.Module.forward:
        parts = ", ".join(f".{part}" for part, _ in module.named_children()) or "a module with one"
        raise UsageError(
            f"{name}: it has no `forward`; give the part that turns observations into actions: {parts}"
        )
    ways: dict[str, Callable[[Any, Any], Any]] = {"scripted": _script, "traced": _trace}
    failures = []
    for way, compile_module in ({"saved": _reload} if is_compiled else ways).items():
        saved = io.BytesIO()
        try:
            with warnings.catch_warnings(), torch.random.fork_rng(devices=[]), torch.no_grad():
                warnings.simplefilter("ignore")  # that TorchScript is deprecated, among others
                torch.jit.save(compile_module(torch, module), saved)
        except Exception as error:  # torch's and the module's own
            failures.append(f"{way}: {_cause(error)}")
            continue
        try:
            if (found := read_checkpoint(Given(name, saved.getvalue(), limits))) is not None:
                return found.model
        except (ModelError, UnsupportedError) as error:
            if is_compiled or isinstance(error, LimitError):
                raise
            failures.append(f"{way}: {str(error).removeprefix(f'{name}: ')}")
    remedy = (
        "export it to ONNX (docs/exporters), or, if it keeps no state and does not branch on values, "
        "give torch.jit.trace(module, example)"
    )
    raise ModelError("\n    ".join([f"{name}: this module cannot be read; {remedy}", *failures]))


def _copy(torch: Any, module: Any) -> Any:
    """A copy on the CPU, in eval mode. In training, a module may keep results that torch will not copy."""

    class Detaching(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        def __torch_function__(self, function: Any, _: Any, arguments: Any = (), named: Any = None) -> Any:
            if function is torch.Tensor.__deepcopy__ and not arguments[0].is_leaf:
                return arguments[0].detach().clone()
            return function(*arguments, **named or {})

    with Detaching():
        copied = copy.deepcopy(module)
    return copied.cpu().eval()


def _reload(torch: Any, module: Any) -> Any:
    torch.jit.save(module, saved := io.BytesIO())
    return torch.jit.load(io.BytesIO(saved.getvalue()), map_location="cpu").eval()


def _script(torch: Any, module: Any) -> Any:
    return torch.jit.script(_copy(torch, module))


def _trace(torch: Any, module: Any) -> Any:
    """A trace, if the module is a plain function of one flat input. Any other would be frozen in silence."""
    module = _copy(torch, module)

    def run(function: Any, example: Any) -> list[Any]:
        torch.default_generator.manual_seed(0)
        return list(_tensors(torch, function(example)))

    def agree(first: list[Any], second: list[Any]) -> bool:
        return all(
            torch.allclose(*pair, atol=1e-5, equal_nan=True) for pair in zip(first, second, strict=True)
        )

    example = _example(torch, module)
    if not agree(run(module, example), run(module, example)):
        raise ValueError("it keeps state between calls, which a trace would freeze")
    with warnings.catch_warnings(record=True) as told:
        # torch's own layers only check shapes in this way.
        warnings.filterwarnings("always", "Converting a tensor", module=r"(?!torch\.)")
        traced = torch.jit.trace(module, example, check_trace=False)
    if told:
        raise ValueError(
            f"line {told[0].lineno} of {told[0].filename} takes a tensor's value, which a trace would freeze"
        )
    if not agree(run(module, other := 1 - 3 * example), run(traced, other)):
        raise ValueError("its trace gives other results than it does")
    return traced


def _example(torch: Any, module: Any) -> Any:
    """One row that the module takes, of a width that one of its layers has."""
    cause = "it has no linear layer"
    layers = (getattr(layer, "in_features", getattr(layer, "input_size", None)) for layer in module.modules())
    is_convolving = any(hasattr(layer, "kernel_size") for layer in module.modules())
    for width in () if is_convolving else dict.fromkeys(size for size in layers if isinstance(size, int)):
        example = torch.linspace(-1, 1, width, dtype=next(module.parameters()).dtype)[None]
        with contextlib.suppress(RuntimeError):  # the shapes do not fit
            module(example)
            return example
        cause = "it takes no flat input of a layer's width"
    raise ValueError(f"no example input can be made: {'its input is an image' if is_convolving else cause}")


def _tensors(torch: Any, result: Any) -> Iterator[Any]:
    if isinstance(result, tuple | list):
        for part in result:
            yield from _tensors(torch, part)
    elif isinstance(result, torch.Tensor):
        yield result.clone()
    else:
        raise ValueError(f"it returns a {type(result).__name__}, where tensors are needed")


def _cause(error: Exception) -> str:
    """The first line of an error, which in torch's is followed by pages of source."""
    return f"{str(error).strip().partition(chr(10))[0].rstrip(':') or type(error).__name__:.300}"
