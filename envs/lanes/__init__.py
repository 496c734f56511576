"""Lanes: the one face that every kind of env shows to the rollout loop."""
