"""How good is a policy?"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from policyrunner.agents.agent import Agent
from policyrunner.agents.contract_settings import ContractLike
from policyrunner.envs.source import EnvLike, EnvSource, Wrapper
from policyrunner.evaluation.result import Result
from policyrunner.evaluation.workers.job import Job
from policyrunner.evaluation.workers.running import Runner, schedule
from policyrunner.policies.policy import ModelLike


def evaluate(
    policy: ModelLike | Agent,
    env: EnvLike,
    episodes: int = 100,
    *,
    seed: int = 0,
    backend: Any = None,
    normalize: Any = None,
    contract: ContractLike = None,
    deterministic: bool | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Iterable[Wrapper] | None = (),
    lanes: int | None = None,
    max_steps: int | None = None,
    reuse_envs: bool = False,
    info_keys: Sequence[str] = (),
    workers: int | None = 1,
    timeout: float | None = None,
    progress: bool = True,
) -> Result:
    """Score a policy. Episode i is `reset(seed=seed + i)` on a new env, whatever the lanes and workers.

    >>> result = evaluate("cartpole.onnx", "CartPole-v1", episodes=20)  # doctest: +SKIP
    >>> result.mean, result.interval()  # doctest: +SKIP

    Args:
        policy: A path, bytes, a `ModelProto` or a `Policy`; or a ready `Agent`, which is left as it was.
        env: An id, a factory, an env or a vector env.
        backend, normalize, contract, deterministic: As for `Agent`. The mode is taken unless
            `deterministic` is false, or the ready agent samples.
        env_kwargs: Arguments for the id's constructor, or for the factory.
        wrappers: Callables from env to env, innermost first.
        lanes: How many envs are stepped for each batched decision; by default up to 32.
        max_steps: Cap on an episode; by default the env's own limit, else 108,000.
        reuse_envs: Keep each lane's env for its next episode. For envs that are costly to make.
        info_keys: Entries of the last step's `info` to keep for each episode.
        workers: Processes to play on. None takes the cores that are worth their start-up.
        timeout: Seconds after which an episode is reported as hung.
        progress: Show a bar, if standard error is a terminal.

    Raises:
        PolicyRunnerError: Ahead of the first step if the policy does not fit; later, with the episode's seed.
        KeyboardInterrupt: On Ctrl-C, with the finished episodes as its `result`.
    """
    seeds, runner = schedule(episodes, seed), Runner(workers, timeout, progress)
    source = EnvSource(env, env_kwargs=env_kwargs, wrappers=wrappers)
    job = Job.build(
        policy,
        source,
        backend=backend,
        normalize=normalize,
        contract=contract,
        deterministic=deterministic,
        lanes=lanes,
        max_steps=max_steps,
        reuse_envs=reuse_envs,
        info_keys=info_keys,
    )
    return runner.run(job, seeds)
