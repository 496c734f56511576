"""Named, typed, batch-resizable arrays."""

from policyrunner.tensors.allocator import Allocator, PoolAllocator
from policyrunner.tensors.proxy import TensorProxy
from policyrunner.tensors.spec import BATCH, Array, TensorSpec

__all__ = ["BATCH", "Allocator", "Array", "PoolAllocator", "TensorProxy", "TensorSpec"]
