"""LLVM IR in, machine code out. The only file that calls llvmlite, which locks around each of its calls."""

import ctypes
import functools
from typing import Any

from policyrunner.policies.compat import llvm_source, start_llvm
from policyrunner.policies.compiler.render.llvm import Target
from policyrunner.policies.errors import UnsupportedError
from policyrunner.policies.support.extras import require


@functools.cache
def _llvm() -> Any:
    llvm = require("llvmlite.binding", "native", "the native backend")
    start_llvm(llvm)
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()
    return llvm


@functools.cache
def host() -> Target:
    """The CPU that this process runs on."""
    llvm = _llvm()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot tell on some systems; the CPU's name then implies them
        features = ""
    return Target(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def _machine(target: Target) -> Any:
    family = _llvm().Target.from_triple(target.triple)
    return family.create_target_machine(cpu=target.cpu, features=target.features, opt=2, jit=True)


def object_code(source: str, target: Target) -> bytes:
    """Compile for any target. The IR is written as it should run, so no optimiser goes over it."""
    llvm = _llvm()
    # A context of its own, since LLVM's shared one never frees a type or a constant.
    with (
        llvm.create_context() as context,
        llvm.parse_assembly(llvm_source(source), context) as module,
        _machine(target) as machine,
    ):
        module.triple, module.data_layout = target.triple, str(machine.target_data)
        module.verify()
        return bytes(machine.emit_object(module))


class Library:
    """Machine code in this process's memory, for as long as this object lives."""

    def __init__(self, source: str, target: Target, imports: frozenset[str] = frozenset()) -> None:
        llvm = _llvm()
        self._engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine(target))
        for name in imports:
            _provide(name)
        self._engine.add_object_file(llvm.ObjectFileRef.from_data(object_code(source, target)))
        self._engine.finalize_object()

    def address(self, function: str) -> int:
        return int(self._engine.get_function_address(function))


def _provide(name: str) -> None:
    """Make a function of Python or the C library known to LLVM, which would abort on a missing one."""
    llvm = _llvm()
    if hasattr(ctypes.pythonapi, name):
        llvm.add_symbol(name, ctypes.cast(ctypes.pythonapi[name], ctypes.c_void_p).value)
    elif not llvm.address_of_symbol(name):
        raise UnsupportedError(f"this process has no function {name!r} for compiled code to call")


@functools.lru_cache(maxsize=16)
def load(source: str, target: Target, imports: frozenset[str]) -> Library:
    """A library for this IR. Weights are no part of it, so checkpoints of one network share theirs."""
    return Library(source, target, imports)
