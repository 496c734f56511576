"""A compiled program as a Python object: its lifetime, its threads, and the CPUs that it compiles for."""

import ctypes
import gc
import mmap
import multiprocessing
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from policyrunner.policies.backends import native
from policyrunner.policies.backends.native import NativeBackend, entry, jit, program
from policyrunner.policies.compiler.render.llvm import Target
from policyrunner.policies.errors import RunError, UnsupportedError
from policyrunner.tensors.allocator import aligned
from policyrunner.tensors.errors import ShapeError
from tests.policies.backends.native.support import compiled, each_target, guarded_run, part_of, typed
from tests.support.models import judge, mlp, normal

NETWORK = mlp(5, 70, 33, 3, activation="Relu", last="Tanh", batch="batch")


@pytest.fixture
def eager_threads(monkeypatch):
    monkeypatch.setattr(program, "WORK_PER_THREAD", 1)


@pytest.mark.parametrize("batch", [0, 1, 2, 4, 50, 301])
def test_threads_change_no_bit(eager_threads, batch):
    x = normal(batch, 5)
    assert (
        guarded_run(compiled(NETWORK, threads=3), [x])[0].tobytes() == compiled(NETWORK).run([x])[0].tobytes()
    )


def test_a_fault_on_a_helper_thread_is_raised():
    both = threading.Barrier(2, timeout=30)

    def call():
        both.wait()
        if threading.current_thread().name.startswith("policyrunner-native"):
            raise RunError("on the helper")

    with pytest.raises(RunError, match="on the helper"):
        program._run_together([call, call], 1)


def test_a_fault_in_the_last_share_is_raised(eager_threads):
    lookup = compiled(typed("int64[batch] i", "g = Gather(t, i) y = Neg(g)", t=normal(3)), threads=2)
    with pytest.raises(RunError, match="an index is outside"):
        lookup.run([np.int64([0, 0, 0, 9])])


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_threads_work_after_a_fork(eager_threads):
    threaded, x = compiled(NETWORK, threads=2), normal(9, 5)
    (expected,) = threaded.run([x])
    child = multiprocessing.get_context("fork").Process(
        target=lambda: np.testing.assert_array_equal(threaded.run([x])[0], expected), daemon=True
    )
    child.start()
    child.join(30)
    assert child.exitcode == 0


def test_a_split_batch_needs_no_helper(eager_threads, monkeypatch):
    """Python shuts its thread pools down when the main thread ends, while other threads may still decide."""
    closed, x = ThreadPoolExecutor(1), normal(9, 5)
    closed.shutdown()
    monkeypatch.setattr(program, "_helpers", lambda *_: closed)
    np.testing.assert_array_equal(compiled(NETWORK, threads=3).run([x])[0], compiled(NETWORK).run([x])[0])


def test_threads_compile_and_run_at_once():
    shared, x = compiled(NETWORK), normal(50, 5)
    (expected,) = shared.run([x])

    def work(width):
        proto = mlp(5, width, batch="batch")
        np.testing.assert_allclose(compiled(proto).run([x])[0], judge(proto, {"obs": x})["out"], atol=1e-5)
        assert all(shared.run([x])[0].tobytes() == expected.tobytes() for _ in range(50))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(work, range(1, 9)))


def test_the_gil_is_released():
    x, y = normal(20_000, 5), np.zeros((20_000, 3), np.float32)
    run, go, seen = compiled(NETWORK).bind([x], [y], aligned), threading.Event(), []
    other = threading.Thread(target=lambda: seen.append(go.wait()))
    other.start()
    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)  # now only a voluntary release lets the other thread in
    try:
        go.set()
        assert any(run() or seen for _ in range(1000))
    finally:
        sys.setswitchinterval(interval)
        other.join()


def test_a_bound_function_keeps_what_it_needs_and_then_lets_go():
    running, x, y = compiled(NETWORK), normal(2, 5), np.zeros((2, 3), np.float32)
    expected, run = running.run([x])[0], running.bind([x], [y], aligned)
    needed = (running._library, running._definition[0], running.module.pool, x)
    watched = list(map(weakref.ref, needed))
    del running, x, needed
    jit.load.cache_clear()
    gc.collect()
    assert (run(), run.__name__) == (None, "part")
    np.testing.assert_array_equal(y, expected)
    assert all(ref() is not None for ref in watched)
    del run
    gc.collect()
    assert all(ref() is None for ref in watched)


def test_checkpoints_share_code_but_not_weights():
    protos, x = [mlp(4, 8, 2, batch="batch", seed=seed) for seed in (1, 5)], normal(3, 4)
    first, second = programs = list(map(compiled, protos))
    assert first._library is second._library
    for proto, running in zip(protos, programs, strict=True):
        np.testing.assert_allclose(running.run([x])[0], judge(proto, {"obs": x})["out"], atol=1e-6)


@pytest.mark.parametrize(
    "x", [normal(3, 5), normal(2, 4), normal(2, 5).astype(float), normal(5, 2).T, normal(10), np.float32(0)]
)
def test_an_array_that_does_not_fit_never_reaches_the_code(x):
    with pytest.raises(ShapeError, match="expected a C-contiguous float32 array"):
        compiled(NETWORK).bind([x], [np.zeros((2, 3), np.float32)], aligned)


def before_a_wall(array):
    """A copy that ends where an unreadable page begins, so that even a harmless read past it crashes."""
    size = array.nbytes + -array.nbytes % mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + mmap.PAGESIZE), np.uint8)
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + size), mmap.PAGESIZE, 0) == 0
    copy = pages[size - array.nbytes : size].view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


EVERYTHING = typed(
    "float[batch, 67] x, bool[batch, 3] mask, double[2, batch, 3] state, int64[batch] i",
    """a = MatMul(x, narrow) h = Relu(x) b = MatMul(h, wide) e = Erf(b) s = Sin(state) g = Gather(wide, i)
       masked = Where(mask, a, low) p = LogSoftmax(masked) best = ArgMax<axis=1>(p)
       top = ReduceMax(x, last)""",
    "e, s, g, best, top",
    narrow=normal(67, 3),
    wide=normal(67, 21),
    low=np.float32(-np.inf),
    last=np.int64([1]),
)


@pytest.mark.skipif(sys.platform == "win32", reason="needs mprotect")
@each_target
def test_nothing_is_read_past_the_end(target):
    running = compiled(EVERYTHING, target)
    for batch in (0, 1, 13):
        inputs = [np.ones(spec.at(batch), spec.dtype) for spec in running.inputs]
        expected = running.run(inputs)
        outputs = [before_a_wall(np.zeros_like(array)) for array in expected]
        running.bind(list(map(before_a_wall, inputs)), outputs, lambda n: before_a_wall(aligned(n)))()
        assert [array.tobytes() for array in outputs] == [array.tobytes() for array in expected]


def written_for(host, proto):
    """The IR that the backend would compile on that CPU, and the target that it would compile it for."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(jit, "host", lambda: host)
        patch.setattr(native, "NativeProgram", lambda part, module, target, threads: (module.source, target))
        return NativeBackend().compile(part_of(proto))


@pytest.mark.parametrize(("width", "wide"), [(16, False), (64, True)])
def test_a_tiny_network_gets_no_512_bit_instruction(width, wide):
    xeon = Target("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx2,+fma,+avx512f,+avx512vl")
    source, target = written_for(xeon, mlp(4, width, width, 2, activation="Relu", batch="batch"))
    assembly = jit._machine(target).emit_assembly(jit._llvm().parse_assembly(jit.llvm_source(source)))
    assert ("zmm" in assembly) == wide


def test_like_steps_share_their_code():
    def instructions(heads):
        body = " ".join(f"h{i} = MatMul(x, w{i}) p{i} = Softmax(h{i})" for i in range(heads))
        joined = f"{body} y = Concat<axis=1>({', '.join(f'p{i}' for i in range(heads))})"
        weights = {f"w{i}": normal(8, 5, seed=i) for i in range(heads)}
        return written_for(jit.host(), typed("float[batch, 8] x", joined, **weights))[0].count(" = fdiv ")

    assert instructions(2) == instructions(20) == 1


def test_a_c_function_is_not_repeated_for_each_accumulator():
    proto = typed("float[batch, 4] x", "h = MatMul(x, w) y = Mod<fmod=1>(h, c)", w=normal(4, 256), c=normal())
    source, target = written_for(jit.host(), proto)
    assert source.count("call float @fmodf") == target.vector_bytes // 4


def test_it_compiles_for_aarch64():
    arm = Target("aarch64-unknown-linux-gnu", "neoverse-n1", "+neon")
    source, _ = written_for(arm, EVERYTHING)
    assert "@llvm.fma.v4f32" in source
    elf = jit.object_code(source, arm)
    assert (elf[:4], elf[18]) == (b"\x7fELF", 183)  # EM_AARCH64


def test_a_huge_program_is_left_to_another_backend(monkeypatch):
    monkeypatch.setattr(entry, "MOST_LINES", 100)
    with pytest.raises(UnsupportedError, match="too large to compile"):
        compiled(NETWORK)


def test_a_missing_c_function_is_an_error_not_an_abort():
    with pytest.raises(UnsupportedError, match="no function 'no_such_function'"):
        jit.Library("", jit.host(), frozenset({"no_such_function"}))


def test_without_llvmlite_the_rest_works(tmp_path):
    (tmp_path / "model.onnx").write_bytes(NETWORK.SerializeToString())
    script = """import sys; sys.modules["llvmlite"] = None
import policyrunner as pr
print(pr.load("model.onnx").backend)
pr.load("model.onnx", "native")"""
    done = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert done.stdout.strip() == "onnxruntime"
    assert "pip install 'policyrunner[native]'" in done.stderr
