"""What every baseline has of an `Agent`: a stream of random numbers for each id, and a regard for masks."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import Self

from policyrunner.agents.acting.arguments import entry
from policyrunner.agents.acting.state import NoiseStreams
from policyrunner.agents.contract import Mask
from policyrunner.agents.errors import ContractError, DecisionError
from policyrunner.agents.inference.names import suggests
from policyrunner.agents.spaces import Space, branches, leaves, mask_size, paths, size_of
from policyrunner.envs.batches import Batch, Flags
from policyrunner.tensors import Array
from policyrunner.tensors.errors import did_you_mean, warn

IGNORE_MASKS = "--set mask.use=false (contract= in Python)"


class Seat(NamedTuple):
    """Where a baseline plays: two spaces, and the user's settings for masks."""

    observations: Space
    actions: Space
    mask: Mask


class BaselinePlayer(ABC):
    """A baseline for two spaces. To the loop, a team or a wrapper it is an agent."""

    clipped: Array | None = None
    deterministic = False

    def __init__(self, name: str, address: str | None, seat: Seat) -> None:
        observations, actions, mask = seat
        self.name, self.address, self.action_space = name, address, actions
        self.takes_mask = mask_size(actions) > 0 and mask.use is not False
        self._settings = {
            f"mask.{key}": value for key in ("use", "key") if (value := getattr(mask, key)) is not None
        }
        self.mask_key = (
            _mask_entry(name, observations, mask_size(actions), mask.key) if self.takes_mask else None
        )
        self._mask_path = None if self.mask_key is None else paths(observations)[self.mask_key]
        sizes = [size for leaf in leaves(actions).values() for size in branches(leaf)]
        self._sizes = np.array(sizes, np.int64)
        self._firsts = np.cumsum(self._sizes) - self._sizes  # where each branch begins in a mask
        self._mask_size = sum(sizes)
        self._noise = NoiseStreams(0)

    def __copy__(self) -> Self:
        twin = object.__new__(type(self))
        vars(twin).update(vars(self), _noise=copy.deepcopy(self._noise))
        return twin

    def __repr__(self) -> str:
        return f"<baseline {self.name}>"

    @property
    def recipe(self) -> tuple[Any, ...]:
        """All that decides its actions in a given env."""
        return (sorted(self._settings.items()),)

    def describe(self) -> dict[str, Any]:
        """Its part of a result's provenance."""
        return {
            "model": self.name,
            "model_path": self.address,
            "settings": dict(self._settings),
            "fingerprint": None,
            "deterministic": self.deterministic,
            "backend": None,
        }

    def reset(self, ids: Sequence[Hashable], seeds: Iterable[int] | None = None) -> None:
        """Forget these ids, and with `seeds` start a stream for each."""
        if seeds is None:
            self._noise.forget(ids)
        else:
            self._noise.start(ids, seeds)

    def act_batch(self, obs: Batch, ids: Sequence[Hashable] | None, masks: Flags | None) -> Batch:
        """The actions for a batch of observations, or for a list of single ones."""
        ids = range(_rows(obs)) if ids is None else ids
        if masks is None and (path := self._mask_path) is not None:
            found = [entry(each, path) for each in obs] if isinstance(obs, list) else entry(obs, path)
            masks = np.reshape(found, (len(ids), -1)) != 0
        if masks is not None:
            self._check_masks(ids, masks)
        return self._act(obs, ids, masks)

    @abstractmethod
    def _act(self, obs: Batch, ids: Sequence[Hashable], masks: Flags | None) -> Batch:
        """The actions, given masks that allow something in every branch."""

    def _check_masks(self, ids: Sequence[Hashable], masks: Flags) -> None:
        if masks.shape[1] != self._mask_size:
            raise DecisionError(
                self.name,
                ids,
                f"the mask has {masks.shape[1]} entries, but {self.action_space} has {self._mask_size} "
                f"choices; give a flag for each, or ignore masks with {IGNORE_MASKS}",
            )
        if not (has_choice := np.logical_or.reduceat(masks, self._firsts, axis=1)).all():
            rows, empty = np.nonzero(~has_choice)
            what = "action" if len(self._sizes) == 1 else f"choice for the branch {empty[0]}"
            raise DecisionError(
                self.name,
                dict.fromkeys(ids[row] for row in rows.tolist()),
                f"the mask allows no {what}; allow at least one, where true means allowed",
            )


def _mask_entry(player: str, observations: Space, size: int, key: str | None) -> str | None:
    """The entry of the observation that a model too would take for the mask."""
    sized = [name for name, leaf in leaves(observations).items() if size_of(leaf) == size]
    if key is not None and key not in sized:
        raise ContractError(
            f"mask.key: the observation has no entry {key!r} with {size} flags; {did_you_mean(key, sized)}"
        )
    if key is None and len(named := [name for name in sized if suggests(name, "mask")]) == 1:
        key = named[0]
        if not suggests(key, "action"):
            warn(
                f"{player}: assumed that the observation's entry {key!r} is the action mask; "
                f"confirm that with --set mask.key={key}, or ignore it with {IGNORE_MASKS}"
            )
    return key


def _rows(batch: Batch) -> int:
    if isinstance(batch, dict | tuple):
        return max(map(_rows, batch.values() if isinstance(batch, dict) else batch), default=0)
    return len(batch)
