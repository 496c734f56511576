"""The native backend's own code for aarch64, run under qemu in place of this CPU's."""

import contextlib
import struct
import subprocess

import numpy as np
import pytest

from policyrunner.policies.backends import Program, native
from policyrunner.policies.backends.native import jit
from policyrunner.policies.compiler.render.llvm import Target
from tests.support.c import TOOLCHAINS

ARM = Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")

# It stands in for Python. A request has the slots' sizes and contents, and the answer has their contents.
_HOST = """#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
struct array { char head[%d]; void *data; uint64_t size; } slots[256];
void *policyrunner_entry(void *, void *);
void *PyTuple_GetItem(void *tuple, int64_t i) { (void)tuple; return slots + i; }
void *PyEval_SaveThread(void) { return 0; }
void PyEval_RestoreThread(void *state) { (void)state; }
void Py_IncRef(void *object) { (void)object; }
void *PyObject_CallNoArgs(void *complaint) { (void)complaint; abort(); }
int main(void) {
    for (uint64_t count; fread(&count, 8, 1, stdin); fflush(stdout)) {
        for (struct array *slot = slots + 1; slot <= slots + count; slot++) {
            if (!fread(&slot->size, 8, 1, stdin)) return 1;
            slot->data = realloc(slot->data, slot->size + 1);
            if (fread(slot->data, 1, slot->size, stdin) != slot->size) return 1;
        }
        policyrunner_entry(0, 0);
        for (uint64_t i = 4; i <= count; i++) fwrite(slots[i].data, 1, slots[i].size, stdout);
    }
}
"""


@contextlib.contextmanager
def emulated(folder):
    """While this lasts, what `native` compiles is compiled for aarch64 and runs there."""
    TOOLCHAINS["aarch64"].need()

    class Emulated(Program):
        def __init__(self, part, module, target, threads):
            super().__init__(part)
            (folder / "host.c").write_text(_HOST % object.__basicsize__)
            (folder / "native.o").write_bytes(jit.object_code(module.source, target))
            program = folder / f"host{len(list(folder.glob('host*')))}"
            command = TOOLCHAINS["aarch64"].build(program, folder / "host.c", folder / "native.o")
            self.module = module
            self.process = stack.enter_context(subprocess.Popen(command, stdin=-1, stdout=-1))

        def run(self, inputs):
            module, batch = self.module, self.batch_of(inputs)
            capacity = min(batch, module.block_rows)
            scratch = np.zeros(module.scratch_for_single + capacity * module.scratch_per_row, np.uint8)
            arrays = [*inputs, *(np.zeros(spec.at(batch), spec.dtype) for spec in self.outputs)]
            slots = [np.int64([0, batch, batch, capacity, 0]), module.pool, scratch, *arrays]
            self.process.stdin.write(struct.pack("q", len(slots)))
            self.process.stdin.writelines(struct.pack("q", slot.nbytes) + slot.tobytes() for slot in slots)
            self.process.stdin.flush()
            read = [
                np.frombuffer(self.process.stdout.read(x.nbytes), x.dtype).reshape(x.shape) for x in arrays
            ]
            return read[len(inputs) :]

    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "host", lambda: ARM)
        patch.setattr(native, "NativeProgram", Emulated)
        yield
