"""The rule that stacks observations."""

from collections.abc import Sequence
from typing import Any, Literal, get_args

import numpy as np
from gymnasium import spaces

from policyrunner.agents.spaces import assemble, leaves, paths, unsupported
from policyrunner.envs.batches import Batch, Indices
from policyrunner.envs.errors import check_count
from policyrunner.envs.wrappers.rule import Info, Rule, Seen
from policyrunner.tensors import Array
from policyrunner.tensors.errors import UsageError, did_you_mean

Order = Literal["oldest_first", "newest_first"]
Layout = Literal["new_axis", "first_axis", "last_axis"]
Fill = Literal["zeros", "first"]


class History(Rule):
    """Keeps the last observations of each lane."""

    def __init__(
        self,
        env: Any,
        length: int,
        *,
        order: Order,
        layout: Layout,
        fill: Fill,
        terms: Sequence[int] | None = None,
    ) -> None:
        """Trainers differ on each of these choices, and a wrong one fits all the same, so none has a default.

        Args:
            length: How many observations are kept. Each entry of a Dict or Tuple has its own history.
            order: "oldest_first" or "newest_first".
            layout: "new_axis" stacks along a new first axis; "first_axis" and "last_axis" join on that one.
            fill: What stands for the time before the episode: "zeros", or its "first" observation.
            terms: With "last_axis", the sizes of the terms in a vector, to keep each term's history together.
        """
        self._wrap(env, {"length": length, "order": order, "layout": layout, "fill": fill, "terms": terms})
        check_count("length", length)
        for name, value, choices in (
            ("order", order, Order),
            ("layout", layout, Layout),
            ("fill", fill, Fill),
        ):
            if value not in get_args(choices):
                raise UsageError(f"{name} is {value!r}; {did_you_mean(str(value), get_args(choices))}")
        boxes = _boxes(self._inner_observations)
        if terms is not None:
            _check_terms(terms, layout, self._inner_observations)
        self._length, self._order, self._layout, self._fill = length, order, layout, fill
        self._cuts = [] if terms is None else np.cumsum(terms)[:-1].tolist()
        self._paths = list(paths(self._inner_observations).values())
        self._frames = [
            np.zeros((self._width, length, *box.shape), box.dtype) for box in boxes
        ]  # oldest first
        self._starting = np.zeros(self._width, bool)
        self._expose(observations=self._widened(self._inner_observations))

    def _begin(self, lanes: Indices, seeds: list[int | None]) -> None:
        self._starting[lanes] = True

    def _show(self, seen: Seen) -> tuple[Batch, Info]:
        starting, self._starting[seen.lanes] = self._starting[seen.lanes], False
        arranged = []
        for frames, path in zip(self._frames, self._paths, strict=True):
            newest = seen.obs
            for key in path:
                newest = newest[key]
            kept = frames[seen.lanes, 1:]
            kept[starting] = newest[starting, None] if self._fill == "first" else 0
            frames[seen.lanes] = history = np.concatenate([kept, newest[:, None]], axis=1)
            arranged.append(self._arranged(history))
        return assemble(self._inner_observations, iter(arranged)), {}

    def _arranged(self, history: Array) -> Array:
        """From `(lanes, time, *shape)`, oldest first, to the caller's layout."""
        if self._order == "newest_first":
            history = history[:, ::-1]
        if self._layout == "new_axis" or history.ndim == 2:
            return history
        if self._layout == "first_axis":
            return history.reshape(len(history), -1, *history.shape[3:])
        terms = np.split(history, self._cuts, axis=-1)
        return np.concatenate([frame for term in terms for frame in term.swapaxes(0, 1)], axis=-1)

    def _widened(self, space: Any) -> spaces.Space[Any]:
        if isinstance(space, spaces.Dict):
            return spaces.Dict([(key, self._widened(part)) for key, part in space.items()])
        if isinstance(space, spaces.Tuple):
            return spaces.Tuple(map(self._widened, space))
        low, high = space.low, space.high
        if self._fill == "zeros":
            low, high = np.minimum(low, 0), np.maximum(high, 0)
        low, high = (self._arranged(np.stack([bound] * self._length)[None])[0] for bound in (low, high))
        return spaces.Box(low.astype(space.dtype), high.astype(space.dtype), dtype=space.dtype)


def _boxes(space: spaces.Space[Any]) -> list[spaces.Box]:
    boxes = [leaf for leaf in leaves(space).values() if isinstance(leaf, spaces.Box)]
    if unsupported(space) or len(boxes) < len(leaves(space)):
        raise UsageError(
            f"a history needs Box observations, but the space is {space}; "
            "wrap the env in gymnasium's FlattenObservation first"
        )
    return boxes


def _check_terms(terms: Sequence[int], layout: Layout, space: spaces.Space[Any]) -> None:
    for size in terms:
        check_count("the size of a term", size)
    if layout != "last_axis" or space.shape != (sum(terms),):
        raise UsageError(
            f"terms of {sum(terms)} values in all need layout='last_axis' and a vector of that size; "
            f"the layout is {layout!r} and the space is {space}"
        )
