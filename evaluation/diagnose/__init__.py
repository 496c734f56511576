"""Why is a policy worse than in training? Answered by trying the usual explanations."""

import itertools
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, cast

from gymnasium.spaces import Box

from policyrunner.agents.acting.config import policy_for
from policyrunner.agents.agent import Agent
from policyrunner.agents.contract import Contract
from policyrunner.agents.contract.draft import Offer
from policyrunner.agents.contract.settings import ContractLike
from policyrunner.agents.inference import UnsettledError, settle
from policyrunner.agents.spaces import leaves, paths, shape_of
from policyrunner.envs.options import RunOptions, Wrapper
from policyrunner.envs.source import EnvLike, EnvSource
from policyrunner.envs.training import source_for
from policyrunner.envs.training.robots import is_robot, read_once
from policyrunner.envs.wrappers.single_agent import one_agent_remedy
from policyrunner.evaluation.compare import Contrast, contrast, contrast_table
from policyrunner.evaluation.diagnose.hypotheses import ROBOT_CAUSES, Cause, Hypothesis, hypotheses, offered
from policyrunner.evaluation.diagnose.robots import in_pairs, is_slip, judged, robot_hypotheses
from policyrunner.evaluation.moments import Moments
from policyrunner.evaluation.result import Result
from policyrunner.evaluation.running import Job, run_job
from policyrunner.evaluation.statistics.intervals import figure
from policyrunner.policies.policy import ModelLike, as_policy
from policyrunner.tensors.errors import PolicyRunnerError, UsageError, diverting_warnings

CONFIDENCE = 0.95
ROUNDS = 8  # of estimating statistics
EPISODES_PER_ROUND = 4
MAX_READINGS = 64  # of an ambiguous model
_DEFAULTS = {"epsilon": 1e-8, "clip_obs": 10.0}  # those of Stable-Baselines3's VecNormalize
_ESTIMATED = "normalise with estimated statistics"
_ESTIMATED_ADVICE = (
    "add --normalize with the statistics saved in training, such as vecnormalize.pkl; if they are lost, "
    "diagnose --write-statistics FILE.json saves the estimate"
)


@dataclass(frozen=True, eq=False, repr=False)
class Trial(Contrast):
    """One change, played against the policy as it was given.

    Attributes:
        cause: "normalization", "decoding", "pixels", "sampling", "output", "input" or "network"; for a
            robot also "joint order", "history layout", "scales", "phase", "pose" or "terms".
        verdict: As in a comparison; for a robot also "stays up".
        advice: How to make the change on the command line.
        options: The `normalize`, `contract` and `deterministic` that make it in `evaluate` or `Agent`.
    """

    cause: Cause
    advice: str
    options: dict[str, Any]

    def to_dict(self) -> dict[str, Any]:
        """The trial as plain data."""
        return {"cause": self.cause, "advice": self.advice, **super().to_dict()}


def _helps(trial: Trial) -> bool:
    return is_slip(trial) if trial.cause in ROBOT_CAUSES else trial.verdict == "better"


@dataclass(frozen=True, eq=False)
class Diagnosis:
    """The changes that were tried, from the highest mean return to the lowest.

    Attributes:
        baseline: The policy as it was given. For one that is refused as ambiguous, its worst reading.
        skipped: Why each change that was not scored could not be.
        estimated_statistics: What rollouts gave, as `normalize=` and a `.json` file take them.
        baseline_advice: How to choose the baseline's reading, if the policy is ambiguous; else None.
    """

    baseline: Result
    trials: list[Trial]
    skipped: dict[str, str]
    estimated_statistics: dict[str, Any] | None
    baseline_advice: str | None = None

    @property
    def best(self) -> Trial | None:
        """The best of the changes that are better beyond chance, or None if nothing helps."""
        return next(filter(_helps, self.trials), None)

    def to_dict(self) -> dict[str, Any]:
        """The diagnosis as plain data."""
        best = self.best
        return {
            "cause": best and best.cause,
            "advice": best and best.advice,
            "baseline": self.baseline.to_dict(),
            "baseline_advice": self.baseline_advice,
            "trials": [trial.to_dict() for trial in self.trials],
            "skipped": self.skipped,
            "estimated_statistics": self.estimated_statistics,
        }

    def __repr__(self) -> str:
        return f"<Diagnosis of {len(self.trials)} changes: {self.best.name if self.best else 'none'} helps>"

    def __str__(self) -> str:
        names = [
            "the worst reading" if self.baseline_advice else "as given",
            *(trial.name for trial in self.trials),
        ]
        lines = [contrast_table(self.baseline, self.trials, names, CONFIDENCE), ""]
        if self.skipped:
            lines += [f"Not possible here: {'; '.join(self.skipped)}.", ""]
        return "\n".join([*lines, self._conclusion(), *(f"note: {note}" for note in self.baseline.notes)])

    def _conclusion(self) -> str:
        if best := self.best:
            gain = f"from {figure(self.baseline.mean)} to {figure(best.result.mean)}"
            return f"Likely cause: {best.cause}. The mean rises {gain} if you {best.name}:\n  {best.advice}"
        if self.baseline_advice:
            advice = self.trials[0].advice if self.trials else self.baseline_advice
            return f"The model is ambiguous, and no reading is better beyond chance. The best:\n  {advice}"
        if self.baseline.success_rate == 0 and any(trial.cause in ROBOT_CAUSES for trial in self.trials):
            return (
                "The robot falls, and no trial keeps it up beyond chance. Compare what `check` shows with "
                "training: the terms' order, the joints, the default pose and the gains."
            )
        if tuned := next((trial for trial in self.trials if trial.verdict == "better"), None):
            return f"Nothing to change: to {tuned.name} gains a little, but a slip would cost far more."
        unsure = [t.name for t in self.trials if t.difference > 0 and t.verdict != "better"]
        more = f" More episodes might settle: {'; '.join(unsure)}." if unsure else ""
        return (
            f"Nothing to change: no trial beats the policy as given beyond chance.{more}\n"
            "If it scored higher in training, check the env's version, arguments and wrappers."
        )


def diagnose(
    policy: ModelLike,
    env: EnvLike = None,
    episodes: int = 20,
    *,
    seed: int = 0,
    backend: Any = None,
    normalize: Any = None,
    contract: ContractLike = None,
    deterministic: bool = True,
    env_kwargs: Mapping[str, Any] | None = None,
    wrappers: Iterable[Wrapper] | None = (),
    atari: bool = False,
    lanes: int | None = None,
    max_steps: int | None = None,
    workers: int | None = 1,
    progress: bool = True,
) -> Diagnosis:
    """Try the usual reasons for a low score, one at a time, on shared seeds. Nothing is changed.

    The options are those of `evaluate`, and say how the policy is driven now. Every other reading that a
    warning offers is among the trials. If the policy is refused as ambiguous, its readings are all of them.

    >>> best = diagnose("ppo.onnx", "HalfCheetah-v5").best  # doctest: +SKIP
    >>> pr.evaluate("ppo.onnx", "HalfCheetah-v5", **best.options)  # doctest: +SKIP
    """
    options = RunOptions.among(locals())
    if isinstance(policy, Agent):
        raise UsageError("diagnose builds its own agents; give it agent.policy and the agent's options")
    policy = policy if isinstance(policy, Mapping) else policy_for(policy, backend, contract)
    source = source_for(policy, env := read_once(env), options)
    if source.agent_spaces is not None:
        raise UsageError(f"{source.name} has several agents; {one_agent_remedy(source)}")
    experiment = _Experiment(policy, source, options, env if is_robot(env) else None)
    try:
        experiment.play_as_given()
    except UnsettledError as refusal:
        return _among_readings(experiment, refusal)
    # The trials are wrong on purpose; what they would warn of says nothing about the policy as given.
    with diverting_warnings():
        offers = experiment.offers(experiment.agent)
        contract, robot = experiment.agent.contract, source.robot_facts
        slips = list(robot_hypotheses(contract, robot.body)) if robot and contract.robot.terms else []
        for hypothesis in [*slips, *hypotheses(experiment.agent), *map(offered, offers)]:
            experiment.play(hypothesis)
        experiment.play_if_all_fall(in_pairs(slips))
        estimated = None if robot else experiment.play_estimated()
    return Diagnosis(experiment.baseline, experiment.ranked(), experiment.skipped, estimated)


def _among_readings(experiment: "_Experiment", refusal: UnsettledError) -> Diagnosis:
    """Play every reading of a policy that cannot be driven as it is, and set them against the worst."""
    pending = list(map(offered, _first_ways_on(refusal)))
    seen: set[frozenset[str]] = set()
    with diverting_warnings():
        for hypothesis in itertools.islice(pending, MAX_READINGS):  # the list grows as readings branch
            outcome, further = experiment.play(hypothesis), list[Offer]()
            if isinstance(outcome, Agent):
                further = experiment.offers(outcome, hypothesis.settings)
            elif isinstance(outcome, UnsettledError) and (further := _first_ways_on(outcome)):
                del experiment.skipped[hypothesis.name]
            for longer in (hypothesis.followed_by(offered(offer)) for offer in further):
                if (settings := frozenset(longer.settings)) not in seen:  # it may be reached in another order
                    seen.add(settings)
                    pending.append(longer)
    if not experiment.played:
        raise refusal
    experiment.skipped |= {left.name: f"over {MAX_READINGS} readings" for left in pending[MAX_READINGS:]}
    worst = min(experiment.played, key=lambda played: experiment.played[played].mean)
    experiment.baseline = experiment.played.pop(worst)
    return Diagnosis(experiment.baseline, experiment.ranked(), experiment.skipped, None, worst.advice)


def _first_ways_on(refusal: UnsettledError) -> list[Offer]:
    """What is refused of the rest may be due to a network that only stands in, so that is settled first."""
    first = next((offer.part for offer in refusal.offers if offer.part.startswith("network")), None)
    return [offer for offer in refusal.offers if first in (None, offer.part)]


class _Experiment:
    """The policy as it was given, and the changes that have been played since."""

    job: Job
    agent: Agent
    baseline: Result

    def __init__(self, policy: ModelLike, source: EnvSource, options: RunOptions, mjcf: EnvLike) -> None:
        self.mjcf = mjcf  # if it is a robot's, whose gains and pose can change with the contract
        self.policy, self.source = as_policy(policy, options.backend), source
        self.options, contract = replace(options, backend=None), options.contract
        self.given: dict[str, Any] = {
            "normalize": options.normalize,
            "contract": list(contract) if isinstance(contract, list | tuple) else [contract],
            "deterministic": options.deterministic,
        }
        self.played: dict[Hypothesis, Result] = {}
        self.skipped: dict[str, str] = {}
        self.fingerprints: set[str] = set()

    def play_as_given(self) -> None:
        self.job = self._changed(self.given)
        self.agent = cast(Agent, self.job.agent)
        self.baseline = run_job(self.job)
        self.fingerprints.add(self.agent.fingerprint)

    def offers(self, agent: Agent, settings: Iterable[str] = ()) -> list[Offer]:
        """The other readings of whatever an agent assumes, which was made with these further settings."""
        robot, spaces = self.source.robot_facts, (agent.observation_space, agent.action_space)
        overrides = [
            None if robot else Contract(joints=agent.contract.joints),
            *self.given["contract"],
            *settings,
        ]
        return settle(self.policy, *spaces, overrides, agent.normalization, agent.deterministic, robot).offers

    def play(self, hypothesis: Hypothesis) -> Agent | PolicyRunnerError | None:
        """Score a change. Returns its agent or what stood in the way, or None if it was scored before."""
        try:
            job = self._changed(self._options(hypothesis))
            agent = cast(Agent, job.agent)
            if agent.fingerprint in self.fingerprints:  # each trial widens the others' intervals
                return None
            self.fingerprints.add(agent.fingerprint)
            self.played[hypothesis] = run_job(job)
        except PolicyRunnerError as error:
            self.skipped[hypothesis.name] = str(error)
            return error
        return agent

    def play_if_all_fall(self, hypotheses: Iterable[Hypothesis]) -> None:
        """Many more changes, of which those are kept that keep a robot up. The others end at once."""
        if not any(result.success_rate for result in (self.baseline, *self.played.values())):
            for hypothesis in hypotheses:
                if isinstance(self.play(hypothesis), Agent) and not self.played[hypothesis].success_rate:
                    del self.played[hypothesis]

    def play_estimated(self) -> dict[str, Any] | None:
        try:
            statistics = self._estimate()
        except PolicyRunnerError as error:
            self.skipped[_ESTIMATED] = str(error)
            return None
        if statistics:
            options = {"normalize": statistics}
            self.play(Hypothesis("normalization", _ESTIMATED, _ESTIMATED_ADVICE, options=options))
        return statistics

    def ranked(self) -> list[Trial]:
        results = {hypothesis.name: result for hypothesis, result in self.played.items()}
        trials = []
        for tried, found in zip(self.played, contrast(self.baseline, results, CONFIDENCE), strict=True):
            fields = vars(judged(found, self.baseline) if tried.cause in ROBOT_CAUSES else found)
            trials.append(
                Trial(**fields, cause=tried.cause, advice=tried.advice, options=self._options(tried))
            )
        return sorted(trials, key=lambda trial: -trial.difference)

    def _estimate(self) -> dict[str, Any] | None:
        """Statistics in the layout of a `.json` file, or None if the observation has no vectors to normalise.

        A policy without its statistics visits the wrong states, and so gives the wrong statistics. Therefore
        each round plays with those of all rounds so far, as training did, and the best round's are kept.
        The rounds have seeds of their own, so that the statistics cannot be fitted to the scored episodes.
        """
        space = self.job.source.observation_space
        gathered = {
            key: Moments(paths(space)[key])
            for key, leaf in leaves(space).items()
            if isinstance(leaf, Box) and len(shape_of(leaf)) < 3
        }
        if not gathered:
            return None

        def score(job: Job, number: int) -> float:
            start = job.options.seeds.stop + number * EPISODES_PER_ROUND
            seeds = range(start, start + EPISODES_PER_ROUND)
            episodes = replace(job, observers=list(gathered.values())).play(seeds)
            return sum(sorted(episode.total_reward for episode in episodes))

        score(self.job, 0)
        rounds = []
        for number in range(1, ROUNDS + 1):
            by_leaf = {
                key: {"mean": moments.mean.tolist(), "var": moments.variance.tolist(), **_DEFAULTS}
                for key, moments in gathered.items()
            }
            statistics = by_leaf.get("", by_leaf)
            rounds.append((score(self._changed(self.given | {"normalize": statistics}), number), statistics))
        return max(reversed(rounds), key=lambda played: played[0])[1]

    def _options(self, hypothesis: Hypothesis) -> dict[str, Any]:
        contract = [*self.given["contract"], *hypothesis.settings]
        return {**self.given, "contract": contract, **hypothesis.options}

    def _changed(self, options: dict[str, Any]) -> Job:
        changed = replace(self.options, **options)
        source = self.source if self.mjcf is None else source_for(self.policy, self.mjcf, changed)
        return Job.build(self.policy, source, changed)
