"""Backends, and the kit for writing one."""

from policyrunner.policies.backends.base import Backend, Part, Program, Scratch, Support
from policyrunner.policies.backends.converter import ConverterBackend, Emitter

__all__ = ["Backend", "ConverterBackend", "Emitter", "Part", "Program", "Scratch", "Support"]
