"""What can go wrong between a file and its outputs."""

from policyrunner.tensors.errors import PolicyRunnerError


class ModelError(PolicyRunnerError):
    """The model is broken, or is no model."""


class LimitError(ModelError):
    """The model passes one of the `Limits`."""


class UnsupportedError(PolicyRunnerError):
    """No chosen backend can run some of the model."""


class RunError(PolicyRunnerError):
    """A node failed on the inputs that it was given."""


class MissingExtraError(PolicyRunnerError, ImportError):
    """A feature needs an optional package."""
