"""Atari emulators that load a game once, for envs that are new in every other way.

ale-py loads the ROM when an env is made, and again at each seeded reset. A load takes as long as 1,000
frames, nearly all of it for a table of colours. So an emulator whose env is gone is kept, and a later load of
the same game restores the state that its own load left, with the new seed. In ALE's source:

- `loadROM` builds the console, the game's scorer and the environment anew from the ROM and the settings.
  `random_seed` seeds only the environment's generator, which a saved state holds.
- A saved state lacks the pictures, the copy of the RAM, the switches and sticks, and the action that may
  stick. `reset_game` sets all of those again.
- Neither touches the flag of a half-drawn frame, so we clear it with a frame of our own. The loads of Q*bert
  and Tetris leave it set, which changes nothing that outlasts their reset.

The two are therefore the same from `reset_game` on, as `scripts/atari_games.py` confirms for every game.
Whoever looks any earlier gets a true load.
"""

import collections
import contextlib
import functools
import struct
import sys
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

_VERSIONS = ("0.12.",)  # of ale-py, for which the above is known to hold
_SEED = "random_seed"
_SETTERS = ("setBool", "setFloat", "setInt", "setString")
_PLAIN_SETTINGS = {"repeat_action_probability", "max_num_frames_per_episode"}  # others may draw or record
_OF_THE_GAME = ("getLegalActionSet", "getMinimalActionSet", "getRAMSize", "getScreenDims", "setLoggerMode")
_HEAD, _TAIL = 24, 8  # bytes of a saved state, around the text that ends with the generator


@dataclass(frozen=True, eq=False)
class _Loaded:
    """An emulator, what it has loaded, and the state that this left, cut where the generator goes."""

    ale: Any
    game: object
    head: bytes
    body: bytes
    tail: bytes

    def state(self, seed: int) -> bytes:
        return self.head + _counted(self.body + _generator(seed)) + self.tail

    def restore(self, seed: int) -> None:
        import ale_py

        state = ale_py.ALEState(self.state(seed))
        self.ale.setInt(_SEED, seed)
        self.ale.restoreState(state)
        self.ale.act(ale_py.Action.NOOP)  # to end a frame that the last game left half drawn
        self.ale.restoreState(state)


spares: collections.deque[_Loaded] = collections.deque(maxlen=32)  # of about 1 MB each


def is_emulated(env: Any) -> bool:
    """Whether this is ale-py's own env, under any wrappers, in a version whose emulators can be kept."""
    return type(getattr(env, "unwrapped", env)) is _env_class()


@contextlib.contextmanager
def kept() -> Iterator[None]:
    """A block in which the Atari envs that this thread makes, by whatever code, share spare emulators."""
    if (kind := _env_class()) is None or "ale" in vars(kind):
        yield
        return
    kind.ale = _Adopter()
    try:
        yield
    finally:
        with contextlib.suppress(AttributeError):  # two threads came in at once
            del kind.ale


def _env_class() -> Any:
    ale_py = sys.modules.get("ale_py")
    is_known = getattr(ale_py, "__version__", "").startswith(_VERSIONS)
    return getattr(ale_py, "AtariEnv", None) if is_known else None


class _Adopter:
    """Takes over `self.ale = ALEInterface()` in the env's constructor. Reading `ale` passes it by."""

    def __init__(self) -> None:
        self._thread = threading.get_ident()

    def __set__(self, env: Any, ale: Any) -> None:
        is_ours = threading.get_ident() == self._thread and is_emulated(env) and "ale" not in vars(env)
        interface: Any = type(ale)
        vars(env)["ale"] = _stand_in(interface)(ale) if is_ours else ale


class _Emulator:
    """Stands in for an `ALEInterface`. The true one is spare only once nothing refers to this."""

    def __init__(self, ale: Any) -> None:
        self._ale = ale
        self._settings: dict[str, Any] = {}
        self._roms: frozenset[bytes] = frozenset()  # all so far, since a game may change settings for good
        self._loaded: _Loaded | None = None
        self._owed: list[tuple[str, tuple[Any, ...]]] = []  # the calls since a load that was only a restore

    def __del__(self, keep: Callable[[_Loaded], None] = spares.append) -> None:  # globals go first at exit
        if self._loaded:
            keep(self._loaded)

    def __reduce__(self) -> Any:
        raise TypeError("cannot pickle 'ALEInterface' object")

    def loadROM(self, path: Any) -> None:
        seed, game = self._ale.getInt(_SEED), self._game(path)
        if game and seed != -1:  # which stands for the time of day
            if self._loaded is None or self._loaded.game != game:
                self._loaded = _take_spare(game)
            if self._loaded:
                self._ale = self._loaded.ale
                self._loaded.restore(seed)
                self._owed = [("setInt", (_SEED, seed)), ("loadROM", (path,))]
                return
        self._loaded, self._owed = None, []
        self._ale.loadROM(path)
        self._loaded = _saved(self._ale, game, seed) if game else None

    def reset_game(self) -> None:
        self._owed = []
        self._ale.reset_game()

    def _game(self, path: Any) -> object:
        """All that a load depends on but the seed; None if it may do more than a state can hold."""
        if not Path(path).is_file():
            return None
        self._roms |= {rom := Path(path).read_bytes()}
        unusual = {key: value for key, value in self._settings.items() if key not in _PLAIN_SETTINGS}
        if unusual not in ({}, {"sound_obs": False}):
            return None
        return str(path), rom, self._roms, dict(self._settings)

    def _change(self, name: str, *arguments: Any) -> None:
        """Change a setting, the mode or the difficulty."""
        is_setting = name in _SETTERS and arguments[:1] != (_SEED,)
        if is_setting:
            self._load_truly()
            self._loaded = None
        getattr(self._ale, name)(*arguments)
        if is_setting:
            self._settings[arguments[0]] = arguments[1]
        elif self._owed:
            self._owed.append((name, arguments))

    def _load_truly(self) -> None:
        owed, self._owed = self._owed, []
        for name, arguments in owed:
            getattr(self._ale, name)(*arguments)


@functools.cache
def _stand_in(interface: type) -> type[_Emulator]:
    """`_Emulator` with all the other methods of the interface. `isinstance` takes it for that."""

    def forwarded(name: str) -> Any:
        if name in (*_SETTERS, "setMode", "setDifficulty"):
            return functools.partialmethod(_Emulator._change, name)
        looks = name not in _OF_THE_GAME

        def method(self: _Emulator, *arguments: Any, **more: Any) -> Any:
            if self._owed and looks:
                self._load_truly()
            return getattr(self._ale, name)(*arguments, **more)

        return method

    methods = {name: forwarded(name) for name in {*dir(interface)} - {*dir(_Emulator)} if name[0] != "_"}
    return type(interface.__name__, (_Emulator,), {**methods, "__class__": interface})


def _take_spare(game: object) -> _Loaded | None:
    for spare in spares.copy():
        if spare.game == game:
            with contextlib.suppress(ValueError):  # another thread has taken it
                spares.remove(spare)
                return spare
    return None


def _saved(ale: Any, game: object, seed: int) -> _Loaded | None:
    """A load that is just done; None unless its generator is as the seed left it, and in the form we write.

    A game whose start draws numbers fails this, as its state may then depend on the seed.
    """
    state, generator = ale.cloneState(include_rng=True).serialize(), _generator(seed)
    body = state[_HEAD + 4 : -_TAIL - len(generator)]
    loaded = _Loaded(ale, game, state[:_HEAD], body, state[-_TAIL:])
    return loaded if loaded.state(seed) == state else None


def _generator(seed: int) -> bytes:
    """A `std::mt19937` that has just been seeded, as GNU's library writes it."""
    twister: Any = np.random.RandomState(seed % 2**32).get_state()
    return _counted(" ".join(map(str, [*twister[1].tolist(), twister[2]])).encode())


def _counted(text: bytes) -> bytes:
    return struct.pack("<i", len(text)) + text
