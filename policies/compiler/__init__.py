"""Compiles a graph to LLVM IR or to C, with no need of a compiler for either. `docs/native.md` says how.

`converters/` turn nodes into `operations` on one row, `schedule` fuses those into steps, `codegen/` writes
each step in the loop form of `instructions`, and `render/` prints that. `reference` gives the same bits
in numpy.
"""
