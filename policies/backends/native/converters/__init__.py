"""One converter per operator, by family. Importing this registers them with `NativeBackend`."""

from policyrunner.policies.backends.native.converters import elementwise, layers, layout, reductions

__all__ = ["elementwise", "layers", "layout", "reductions"]
