"""One converter per operator, by family: each turns a node into operations on one row."""

from policyrunner.policies.compiler.converters import elementwise, layers, layout, reductions, windows  # noqa: F401
from policyrunner.policies.compiler.converters.table import CONVERTERS, obstacle

__all__ = ["CONVERTERS", "obstacle"]
