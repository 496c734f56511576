"""The loop form as text: one file for each language."""
