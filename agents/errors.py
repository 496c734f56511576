"""What can go wrong between an observation and an action."""

from collections.abc import Hashable, Iterable

from policyrunner.tensors.errors import PolicyRunnerError


class ContractError(PolicyRunnerError, ValueError):
    """A setting is misspelt, or has a value that cannot work."""


class StatisticsError(PolicyRunnerError, ValueError):
    """Observation statistics are broken, or are no statistics."""


class MismatchError(PolicyRunnerError):
    """The model does not fit the spaces, or can be read in several ways. `problems` lists them all."""

    exit_code = 1

    def __init__(self, where: str, problems: Iterable[str]) -> None:
        self.problems = list(dict.fromkeys(problems))
        if len(self.problems) == 1:
            super().__init__(f"{where}: {self.problems[0]}")
        else:
            super().__init__("\n  - ".join([f"{where}: {len(self.problems)} problems", *self.problems]))


class DecisionError(PolicyRunnerError):
    """No honest action exists for the agents in `ids`; `cause` says why. No memory was changed."""

    def __init__(self, where: str, ids: Iterable[Hashable], cause: str) -> None:
        self.ids = list(ids)
        self.cause = cause
        named = ", ".join(map(repr, self.ids[:5])) + (", ..." if len(self.ids) > 5 else "")
        super().__init__(f"{where}, agent{'s' if len(self.ids) > 1 else ''} {named}: {cause}")
