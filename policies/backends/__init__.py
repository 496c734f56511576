"""Backends, and the kit for writing one."""

from policyrunner.policies.backends.base import Backend, Part, Program, Scratch, Support

__all__ = ["Backend", "Part", "Program", "Scratch", "Support"]
