"""Does a model fit an env, and how will it be driven?"""

import json
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from policyrunner.agents.acting.config import policy_for
from policyrunner.agents.agent import Agent
from policyrunner.agents.contract import SPACES, Contract
from policyrunner.agents.contract.settings import ContractLike
from policyrunner.agents.errors import MismatchError
from policyrunner.agents.inference import UnsettledError
from policyrunner.agents.spaces import Space, brief
from policyrunner.policies.backends.registry import BackendLike
from policyrunner.policies.policy import ModelLike
from policyrunner.tensors.errors import diverting_warnings


@dataclass(frozen=True)
class CheckReport:
    """The answer of `check`. It is true if the model fits.

    Where there are `problems`, the `contract` holds as much as could be settled, and there is no `backend`.
    """

    model: str
    contract: Contract
    problems: list[str]
    warnings: list[str]
    backend: str | None
    notes: list[str] = field(default_factory=list)  # about a checkpoint's env, or the agents of a game

    @property
    def ok(self) -> bool:
        """Whether an `Agent` can be made for that env, with the same arguments."""
        return not self.problems

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        return f"<CheckReport of {self.model}: {len(self.problems)} problems, {len(self.warnings)} warnings>"

    def __str__(self) -> str:
        count = len(self.problems)
        verdict = f"fits, and runs on {self.backend}" if self.ok else f"{count} problem{'s' * (count > 1)}"
        told = [text for text in self.warnings if not text.startswith("assumed for ")]  # those are reasons
        sections = [
            list(_describe(self.contract)),
            [*(f"warning: {text}" for text in told), *(f"note: {text}" for text in self.notes)],
            [f"{self.model}: {verdict}", *(f"  - {problem}" for problem in self.problems)],
        ]
        return "\n\n".join("\n".join(lines) for lines in sections if lines)

    def to_dict(self) -> dict[str, Any]:
        """What `check --json` prints."""
        return {
            "model": self.model,
            "ok": self.ok,
            "problems": self.problems,
            "warnings": self.warnings,
            "notes": self.notes,
            "backend": self.backend,
            "contract": self.contract.to_dict(),
        }


def check(
    policy: ModelLike,
    env: Any = None,
    *,
    observation_space: Space | None = None,
    action_space: Space | None = None,
    backend: BackendLike | None = None,
    normalize: object = None,
    contract: ContractLike = None,
    deterministic: bool = True,
    seed: int = 0,
) -> CheckReport:
    """Work out how a model would be driven, and report every mismatch instead of raising it.

    `env` is an id, a factory, an env, or a pair of an observation and an action space. The other arguments
    are `Agent`'s. Bad input, such as a missing file or a misspelt setting, still raises. `pr.check` takes a
    checkpoint's env and wrappers as `evaluate` does.

        report = pr.check("ppo.onnx", "CartPole-v1")
        assert report.ok, report
    """
    loaded = policy_for(policy, backend, contract)
    told: list[str] = []
    with diverting_warnings(lambda text: told.append(text.removeprefix(f"{loaded.name}: "))):
        try:
            agent = Agent(
                loaded,
                env,
                observation_space=observation_space,
                action_space=action_space,
                normalize=normalize,
                contract=contract,
                deterministic=deterministic,
                seed=seed,
            )
        except MismatchError as error:
            settled = error.contract if isinstance(error, UnsettledError) else Contract()
            return CheckReport(loaded.name, settled, error.problems, told, None)
        return CheckReport(loaded.name, agent.contract, [], told, agent.backend)


def _describe(contract: Contract) -> Iterator[str]:
    """Each part with its settings, and under it the reasons."""
    settings = contract.settings()
    for key in SPACES:
        if (space := getattr(contract, key)) is not None:
            yield f"{key}: {brief(space)}"
            yield from _reasons(contract, [key])
    for path, part in contract.parts():
        key = ".".join(path)
        fields = [name for name in part.__struct_fields__ if f"{key}.{name}" in settings]
        if fields:
            yield f"{key}: {', '.join(f'{name}={_shown(getattr(part, name))}' for name in fields)}"
            yield from _reasons(contract, [key, *(f"{key}.{name}" for name in part.__struct_fields__)])


def _reasons(contract: Contract, keys: list[str]) -> list[str]:
    found = dict.fromkeys(contract.reasons[key] for key in keys if key in contract.reasons)
    return [f"    {reason.level}: {reason.text}" for reason in found]


def _shown(value: Any) -> str:
    if isinstance(value, tuple) and len(value) > 8:
        return f"{json.dumps(value[:3])[:-1]}, ... {len(value)} in all]"
    if isinstance(value, float):
        return f"{value:.6g}"
    return value if isinstance(value, str) else json.dumps(value)
