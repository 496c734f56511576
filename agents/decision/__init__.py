"""Everything between an observation and an action, written as one graph for one agent."""

from policyrunner.agents.decision.graph import Decision, build_decision, takes_mask

__all__ = ["Decision", "build_decision", "takes_mask"]
