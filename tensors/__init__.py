"""Named, typed, batch-resizable arrays."""

from policyrunner.tensors.spec import BATCH, Array, TensorSpec

__all__ = ["BATCH", "Array", "TensorSpec"]
