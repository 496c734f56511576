"""The `native` backend, which compiles a graph to machine code. `docs/native.md` says how it works.

`converters/` turn nodes into a program for one row (`rows.py`); `schedule.py` fuses it into steps;
`codegen/` writes those as LLVM IR; `jit.py` compiles that; and `program.py` makes it callable.
"""

from policyrunner.policies.backends.native import converters as _converters  # noqa: F401 (registers them)
from policyrunner.policies.backends.native.backend import NativeBackend

__all__ = ["NativeBackend"]
