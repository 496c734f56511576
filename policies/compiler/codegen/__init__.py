"""Writes the steps of a program in the loop form, shaped for a machine. The shape never changes a bit."""
