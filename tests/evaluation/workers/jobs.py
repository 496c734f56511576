"""Jobs for the pool that need no model, so that a worker starts at once."""

import os
import time
from pathlib import Path
from types import SimpleNamespace


class Scripted:
    """Calls `act(seed)` for each episode; what that returns is the episode's `value`."""

    def __init__(self, act=lambda seed: None):
        self.act = act

    def play(self, seeds):
        for seed in seeds:
            yield SimpleNamespace(seed=seed, value=self.act(seed), pid=os.getpid())


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except OSError:
        return False


def eventually(condition, seconds=60):
    deadline = time.monotonic() + seconds
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()
