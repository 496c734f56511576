"""How robust is a policy? One thing is changed at a time, on shared seeds.

- `changes` checks what is asked for, and makes a job of each change.
- `findings` sets their results against that of the unchanged env.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from policyrunner.agents.contract.settings import ContractLike
from policyrunner.envs.options import RunOptions, Wrapper
from policyrunner.envs.players import Policies
from policyrunner.envs.source import EnvLike
from policyrunner.envs.training import sources_for
from policyrunner.envs.training.robots import read_once
from policyrunner.evaluation.robustness.changes import Changes, varied_jobs
from policyrunner.evaluation.robustness.findings import Robustness, label
from policyrunner.evaluation.running import Job
from policyrunner.evaluation.studies.cases import Case, check_database, play_cases, study_name
from policyrunner.evaluation.studies.entrants import listed, names_of, read_each
from policyrunner.evaluation.studies.roles import Perturbed
from policyrunner.policies.support.files import PathLike
from policyrunner.tensors.errors import UsageError


def robustness(
    policy: Policies | Iterable[Policies],
    env: EnvLike = None,
    episodes: int = 20,
    *,
    noise: Sequence[float] | None = None,
    action_noise: Sequence[float] | None = None,
    delay: Sequence[int] | None = None,
    vary: Mapping[str, Sequence[Any]] | None = None,
    hold: bool | Sequence[int | str] | None = None,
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
    database: PathLike | None = None,
) -> Robustness:
    """Change one thing at a time, and set each result against the unchanged one on the same seeds.

    >>> found = robustness("ppo.onnx", "Pendulum-v1", noise=[0, 0.1], vary={"g": [8, 12]})  # doctest: +SKIP
    >>> [(each.kind, each.level, each.difference) for each in found.conditions]  # doctest: +SKIP

    If no change is named, all but `vary` are tried at usual levels. The other options are those of `compare`.

    Args:
        policy: One, or a list of them.
        noise: Deviations of noise on the observation, as shares of each feature's own in ordinary play.
        action_noise: Deviations of noise on a continuous action, as shares of half its range; and for a
            discrete one, chances of a random legal choice.
        delay: Numbers of steps by which the observation is late.
        vary: For arguments of the env, the values to try.
        hold: Features to hold at their means: indices, or names such as "arm[2]" and "arm". True takes all.
    """
    options = RunOptions.among(locals())
    changes = Changes.checked(noise, action_noise, delay, vary, hold)
    if not (policies := listed(policy)):
        raise UsageError("the list of policies is empty; give at least one")
    read, env = read_each(policies, options), read_once(env)
    sources = sources_for([each for each, _ in read], env, options)
    jobs = [Job.build(each, source, own) for (each, own), source in zip(read, sources, strict=True)]
    check_database(database, jobs)
    varied = [varied_jobs(read, env, options, name, value) for name, value in changes.arguments]
    cases = []
    for number, (name, job) in enumerate(zip(names_of(job.agent for job in jobs), jobs, strict=True)):
        changed = [(Perturbed(), job), *changes.perturbed(job), *(each[number] for each in varied)]
        study = study_name(f"robustness of {name}", job)
        cases += [Case.of(each, study, name, role, label(role)) for role, each in changed]
    return Robustness.of(play_cases(cases, options, database))
