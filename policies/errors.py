"""What can go wrong between a file and its outputs."""

from policyrunner.tensors.errors import PolicyRunnerError


class ModelError(PolicyRunnerError):
    """The model is broken, or is no model."""


class LimitError(ModelError):
    """The model passes one of the `Limits`."""


class UnsupportedError(PolicyRunnerError):
    """No chosen backend can run some of the model."""

    def __init__(self, message: str, node: str | None = None) -> None:
        super().__init__(message)
        self.node = node  # the first node at fault, where that is known


class RunError(PolicyRunnerError):
    """A node failed on the inputs that it was given."""


class MissingExtraError(PolicyRunnerError, ImportError):
    """A feature needs an optional package."""
