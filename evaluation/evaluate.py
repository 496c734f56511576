"""How good is a policy?"""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from policyrunner.agents.contract.settings import ContractLike, contract_files
from policyrunner.envs.options import RunOptions, Wrapper
from policyrunner.envs.outputs import Outputs, giving
from policyrunner.envs.players import Policies, files_of
from policyrunner.envs.recording.minari_dataset import MinariFolder
from policyrunner.envs.recording.npz import NpzFile
from policyrunner.envs.recording.recorder import Recorder, Trajectory
from policyrunner.envs.source import EnvLike
from policyrunner.envs.training import loaded, source_for
from policyrunner.envs.video import Video
from policyrunner.evaluation.result import Result
from policyrunner.evaluation.running import Interrupted, Job, run_job
from policyrunner.policies.support.files import PathLike, as_path
from policyrunner.tensors.errors import UsageError


def evaluate(
    policy: Policies,
    env: EnvLike = None,
    episodes: int = 100,
    *,
    seed: int = 0,
    backend: Any = None,
    normalize: Any = None,
    contract: ContractLike = None,
    deterministic: bool | None = None,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Iterable[Wrapper] | None = (),
    atari: bool = False,
    lanes: int | None = None,
    max_steps: int | None = None,
    reuse_envs: bool = False,
    info_keys: Sequence[str] = (),
    workers: int | None = 1,
    ray: str | None = None,
    timeout: float | None = None,
    progress: bool = True,
    render: bool = False,
    video: PathLike | None = None,
    video_episodes: str | int | Sequence[str | int] = "first",
    record: PathLike | None = None,
    minari: str | None = None,
    outputs: Outputs = False,
) -> Result:
    """Score a policy. Episode i is `reset(seed=seed + i)` on a new env, whatever the lanes and workers.

    >>> result = evaluate("cartpole.onnx", "CartPole-v1", episodes=20)  # doctest: +SKIP
    >>> result.mean, result.interval()  # doctest: +SKIP

    Args:
        policy: Whatever `load` takes, such as an ONNX file, a checkpoint or a run folder; a ready
            `Agent`, which is left as it was; "random"; or a function from an observation to an action, which
            may also declare `mask` and `rng`.
            For a PettingZoo env, also a map from agents' names, or patterns such as `red_*`, to those.
        env: An id, a factory, an env, a vector env, an EnvPool or a PettingZoo env. By default
            it is the one that the policy declares, whose wrappers apply to a given env too.
        backend, normalize, contract, deterministic: As for `Agent`. The mode is taken unless
            `deterministic` is false, or the ready agent samples.
        env_kwargs: Arguments for the id's constructor, or for the factory.
        wrappers: Callables from env to env, innermost first. One that changes rewards or episodes, or keeps
            learning, gets a warning and a note in the result.
        atari: Apply the standard Atari preprocessing, under the wrappers.
        lanes: How many envs are stepped for each batched decision; by default up to 32, or 1 beside a
            function that may keep state.
        max_steps: Cap on an episode; by default the env's own limit, else 108,000.
        reuse_envs: Keep each lane's env for its next episode. For envs that are costly to make.
        info_keys: Entries of the last step's `info` to keep for each episode.
        workers: Processes to play on. None takes the cores that are worth their start-up.
        ray: The address of a running Ray cluster to play on instead, or "auto".
        timeout: Seconds after which an episode is reported as hung.
        progress: Show a bar, if standard error is a terminal.
        render: Show the episodes in a window, one at a time.
        video: An `.mp4` or `.gif` file for the `video_episodes`.
        video_episodes: Seeds, or "first", "worst", "median", "best" or "all".
        record: An `.npz` file for every step, as `verify` reads them.
        minari: The id of a new local Minari dataset for every step, such as "cartpole/expert-v0".
        outputs: Outputs of the model, such as "value", to put into those two. True stands for all.

    Raises:
        PolicyRunnerError: Ahead of the first step if the policy does not fit; later, with the episode's seed.
        KeyboardInterrupt: On Ctrl-C, with the finished episodes as its `result`.
    """
    options = RunOptions.among(locals())
    if outputs and not record and minari is None:
        raise UsageError("outputs go into a recording; add record= or minari=, or read them from pr.rollout")
    policy = loaded(policy, options)
    source = source_for(policy, env, options)
    job = Job.build(policy, source.rendering("human") if render else source, options)
    inputs = [*files_of(job.agent), *map(as_path, contract_files(contract))]
    if isinstance(normalize, str | os.PathLike):
        inputs.append(as_path(normalize))
    pending_video = Video(video, video_episodes, job.agent, source, options, inputs) if video else None
    if record or minari is not None:
        recorder = Recorder(source)
        job = dataclasses.replace(job, agent=giving(job.agent, outputs), observers=[recorder])
        file = NpzFile(record, source, inputs) if record else None
        dataset = None if minari is None else MinariFolder(minari, source, job.provenance())
        result = _run_and_save(job, recorder, [place.save for place in (dataset, file) if place])
        if dataset:
            result.notes.append(f"the Minari dataset {minari} is in {dataset.path}")
    else:
        result = run_job(job)
    if pending_video:
        try:
            shown = pending_video.save(dict(zip(result.seeds.tolist(), result.returns.tolist(), strict=True)))
        except KeyboardInterrupt:
            raise Interrupted(result) from None
        result.notes.append(f"{video} shows seed{'s' * (len(shown) > 1)} {', '.join(map(str, shown))}")
    return result


def _run_and_save(
    job: Job, recorder: Recorder, saves: Iterable[Callable[[list[Trajectory]], None]]
) -> Result:
    """The episodes that finished are worth having, whatever stopped the others, or failed in another save."""
    try:
        return run_job(job)
    finally:
        with contextlib.ExitStack() as saving:
            for save in saves if (episodes := recorder.episodes) else ():
                saving.callback(save, episodes)
