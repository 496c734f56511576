import contextlib
import io

import numpy as np
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import policyrunner as pr
from policyrunner.evaluation.verify.reference import read_reference
from tests.support import models

POLICY = pr.load(models.mlp(2, 2), "numpy")
NAMES = ["obs/a", "obs/", "action/0", "mask", "episode_start", "format_version", "other"]
SHAPES = st.sampled_from([(), (0,), (3,), (3, 1), (3, 2), (3, 2), (3, 0), (2, 2), (3, 2, 2)])
ARRAYS = arrays.arrays(st.sampled_from(["f2", "f4", "f8", "i1", "u8", "?", "U2", "c8"]), SHAPES)
SOUND = {"obs": np.zeros((3, 2), np.float32), "action": np.zeros(3, np.int64)}


def read_and_use(file):
    """Gives a result or one of our errors."""
    with contextlib.suppress(pr.PolicyRunnerError):
        reference = read_reference(file)
        reference.observation_spaces(POLICY)
        reference.action_spaces(POLICY)
        moments = reference.moments(spaces.Box(-1, 1, (2,)))
        assert len(reference.errors([0] * len(moments), spaces.Discrete(2))) == len(moments)


@given(st.dictionaries(st.sampled_from([*SOUND, *NAMES]), ARRAYS, max_size=3))
def test_any_arrays(tmp_path, contents):
    np.savez(tmp_path / "reference.npz", **SOUND | contents)
    read_and_use(tmp_path / "reference.npz")


@given(st.lists(st.tuples(st.integers(0, 10**6), st.integers(0, 255)), max_size=4), st.integers(0, 2000))
def test_damaged_bytes(tmp_path, changes, length):
    np.savez(stream := io.BytesIO(), **SOUND)
    data = bytearray(stream.getvalue())
    for place, byte in changes:
        data[place % len(data)] = byte
    (tmp_path / "reference.npz").write_bytes(data[:length])
    read_and_use(tmp_path / "reference.npz")
