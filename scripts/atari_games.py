"""Plays every game of ale-py on a kept emulator and on a new one: `python -m scripts.atari_games`.

Run it before adding a version to `envs/emulators.py`. It takes minutes, and exits with 1 on a difference.
"""

import sys
from typing import Any

import ale_py
import numpy as np

from policyrunner.envs import emulators

STEPS = 200
_FOR_TWO = {"combat", "joust", "maze_craze", "warlords"}  # loading one of these ends the process


def played(env: Any, seed: int, steps: int) -> list[object]:
    """Every picture, reward and info of random play with sticky actions, and the first and last states."""
    obs, info = env.reset(seed=seed)
    seen: list[object] = [obs.tobytes(), info, env.clone_state(include_rng=True).serialize()]
    for action in np.random.default_rng(seed).integers(env.action_space.n, size=steps):
        obs, *outcome = env.step(action)
        seen += [obs.tobytes(), env.ale.getRAM().tobytes(), *outcome]
    return [*seen, env.clone_state(include_rng=True).serialize()]


def kept(game: str, **kwargs: Any) -> Any:
    with emulators.kept():
        return ale_py.AtariEnv(game, **kwargs)


def differs(game: str) -> bool:
    """With the game's defaults and with its last mode and difficulty, each after other play."""
    new = ale_py.AtariEnv(game)
    last = {"mode": new.ale.getAvailableModes()[-1], "difficulty": new.ale.getAvailableDifficulties()[-1]}
    played(kept(game, **last), 1, 3 * STEPS)
    if not any(str(spare.ale.getString("rom_file")).endswith(f"{game}.bin") for spare in emulators.spares):
        print(f"{game}: loaded anew each time")
    if played(kept(game), 2, STEPS) != played(new, 2, STEPS):
        return True
    return played(kept(game, **last), 3, STEPS) != played(ale_py.AtariEnv(game, **last), 3, STEPS)


def main() -> int:
    games = sorted({*ale_py.roms.get_all_rom_ids()} - _FOR_TWO)
    wrong = [game for game in games if differs(game)]
    print(f"ale-py {ale_py.__version__}: {len(wrong)} of {len(games)} games differ", *wrong)
    return int(bool(wrong))


if __name__ == "__main__":
    sys.exit(main())
