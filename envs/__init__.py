"""Agents in simulations."""
