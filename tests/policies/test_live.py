"""Stand-ins for the trainers' objects. scripts/trainers/live.py does the same with real ones."""

import contextlib
import pickle
import sys
import warnings
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import policyrunner as pr
from tests.support.checkpoints import Object, torch_members, zip_bytes
from tests.support.models import normal

ZIP = (Path(__file__).parents[2] / "examples" / "policies" / "ppo_cartpole.zip").read_bytes()
OBS = normal(50, 4)
WEIGHT = normal(2, 4)


class PPO:
    def __init__(self, normalizer=None, env=None, saved=ZIP):
        self.normalizer, self.env, self.saved = normalizer, env or normalizer, saved

    def save(self, stream):
        stream.write(self.saved)

    def get_vec_normalize_env(self):
        return self.normalizer

    def get_env(self):
        return self.env


def normalizer(size=4):
    moments = SimpleNamespace(mean=np.arange(size, dtype=float), var=np.full(size, 4.0))
    return SimpleNamespace(obs_rms=moments, norm_obs=True, clip_obs=10.0, epsilon=0.0)


def actions(agent, rows):
    return [agent.act(row) for row in rows]


def test_a_model_is_its_zip():
    policy = pr.load(PPO(), "numpy")
    assert (policy.name, policy.files, policy.sha256) == ("<PPO>", (), pr.load(ZIP, "numpy").sha256)


def test_a_models_statistics_are_frozen():
    model = PPO(normalizer())
    agent = pr.Agent(model, backend="numpy")
    model.normalizer.obs_rms.mean += 100
    assert actions(agent, 2 * OBS + np.arange(4)) == actions(pr.Agent(ZIP, backend="numpy"), OBS)


def test_a_models_critic_is_that_of_the_time_it_was_read():
    model = PPO(normalizer())
    agent = pickle.loads(pickle.dumps(pr.Agent(model, backend="numpy")))
    model.saved = b""
    live, stored = (each.with_outputs("value") for each in (agent, pr.Agent(ZIP, backend="numpy")))
    live.act_batch(2 * OBS + np.arange(4)), stored.act_batch(OBS)
    np.testing.assert_allclose(live.outputs["value"], stored.outputs["value"], rtol=1e-4)


def test_a_method_in_place_of_its_model_is_refused():
    class Predicting(PPO):
        def predict(self, obs):
            return 0, None

    for method in (Predicting().predict, pr.Agent(ZIP, backend="numpy").act):
        with pytest.raises(pr.PolicyRunnerError, match="itself as the policy, not its method"):
            pr.evaluate(method, "CartPole-v1")
        assert pr.evaluate(method.__self__, "CartPole-v1", 1, max_steps=30).returns == [30]


def test_frames_that_are_stacked_after_normalising():
    inner = normalizer(2)
    stack = SimpleNamespace(stacked_obs=SimpleNamespace(n_stack=2), venv=inner)
    agent = pr.Agent(PPO(inner, SimpleNamespace(venv=stack)), backend="numpy")
    assert actions(agent, 2 * OBS + [0, 1, 0, 1]) == actions(pr.Agent(ZIP, backend="numpy"), OBS)


@pytest.mark.parametrize(
    ("saved", "message"), [(None, "cannot save itself"), (b"", "writes no Stable-Baselines3 zip")]
)
def test_a_model_that_does_not_save(saved, message):
    with pytest.raises(pr.PolicyRunnerError, match=f"<PPO>: .*{message}"):
        pr.load(PPO(saved=saved))


class Module:
    """As much of `torch.nn.Module` as is asked of one."""

    training, device, in_features = True, "cuda", 4

    def __init__(self, function=None):
        self.function, self.calls = function, 0  # with a function, it can only be traced

    def __call__(self, obs):
        self.calls += 1
        return self.forward(obs)

    def forward(self, obs):
        raise NotImplementedError

    def cpu(self):
        self.device = "cpu"
        return self

    def eval(self):
        self.training = False
        return self

    def __iter__(self):  # as a Sequential is
        return iter([])

    def modules(self):
        return [self]

    def parameters(self):
        return iter([WEIGHT])

    def named_children(self):
        return [("actor", None)]


class Tensor(np.ndarray):
    clone = np.ndarray.copy


class Net(Module):
    def forward(self, obs):
        return self.function(self, obs @ WEIGHT.T)


def script(module):
    if module.function:
        raise RuntimeError("\nit calls a lambda:\n  pages of source")
    return module


def save(module, stream):
    assert (module.training, module.device) == (False, "cpu")
    code = """class Net(Module):
  __parameters__ = ["weight", ]
  __buffers__ = []
  weight : Tensor
  def forward(self: __torch__.Net, obs: Tensor) -> Tensor:
    return torch.linear(obs, self.weight, None)
"""
    members = torch_members(Object("__torch__.Net", {"weight": WEIGHT})) | torch_members(
        (), "archive/constants"
    )
    stream.write(zip_bytes(members | {"archive/code/__torch__.py": code}))


@pytest.fixture
def torch(monkeypatch):
    def trace(module, example, **_):
        module(example)
        return module

    stand_in = SimpleNamespace(
        Tensor=Tensor,
        nn=SimpleNamespace(Module=Module),
        jit=SimpleNamespace(ScriptModule=type(None), script=script, trace=trace, save=save),
        random=SimpleNamespace(fork_rng=lambda devices: contextlib.nullcontext()),
        overrides=SimpleNamespace(TorchFunctionMode=contextlib.nullcontext),
        default_generator=SimpleNamespace(manual_seed=lambda seed: None),
        no_grad=contextlib.nullcontext,
        linspace=lambda *arguments, dtype: np.linspace(*arguments, dtype=dtype).view(Tensor),
        allclose=np.allclose,
    )
    monkeypatch.setitem(sys.modules, "torch", stand_in)


@pytest.mark.parametrize("function", [None, lambda _, mean: mean], ids=["scripted", "traced"])
def test_a_module_is_read_from_a_copy(torch, function):
    policy = pr.load(module := Net(function), "numpy")
    (result,) = policy.run({policy.inputs[0].name: OBS}).values()
    np.testing.assert_allclose(result, OBS @ WEIGHT.T, atol=1e-5)
    assert (module.training, module.device, module.calls) == (True, "cuda", 0)


def branch(_, mean):
    warnings.warn("Converting a tensor to a Python boolean", stacklevel=1)
    return mean


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (Net(lambda net, mean: mean * net.calls), "scripted: it calls a lambda\n    traced: it keeps state"),
        (Net(branch), "test_live.py takes a tensor's value"),
        (Net(lambda _, mean: {mean.size}), "returns a set"),
        (Module(), r"no `forward`.*\.actor"),
    ],
    ids=["state", "branch", "no tensor", "no forward"],
)
def test_a_module_that_a_trace_would_get_wrong(torch, module, message):
    with pytest.raises(pr.PolicyRunnerError, match=message):
        pr.load(module)


@pytest.mark.filterwarnings("ignore::policyrunner.PolicyRunnerWarning")
def test_live_models_are_compared(torch):
    found = pr.compare(PPO(), Net(), "CartPole-v1", 2, max_steps=5, backend="numpy")
    assert [candidate.name for candidate in found.candidates] == ["<Net>"]


def test_another_object_does_not_get_torch_imported():
    with pytest.raises(pr.PolicyRunnerError, match="not a Net; save it, or export it"):
        pr.load(Net())
    assert "torch" not in sys.modules
