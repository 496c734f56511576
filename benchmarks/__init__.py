"""Speed and memory, each as a ratio to a peer in the same run: `python -m benchmarks [NAME...]`.

A benchmark is a module of this folder with a function `rows()` that yields `timing.Row` objects.
"""
