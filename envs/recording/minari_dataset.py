"""Episodes as a local Minari dataset, written by Minari's own storage."""

import contextlib
import inspect
import os
import re
import secrets
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium import spaces

from policyrunner.agents.spaces import LEAF_TYPES, Space, assemble, paths, size_of
from policyrunner.envs.errors import EnvError
from policyrunner.envs.recording.recorder import Trajectory
from policyrunner.envs.recording.specs import spec_of
from policyrunner.envs.source import EnvSource
from policyrunner.policies.errors import MissingExtraError
from policyrunner.policies.support.extras import require
from policyrunner.tensors import Array
from policyrunner.tensors.errors import FileError, UsageError, warn

# Minari's form of an id. It takes any folder that holds one called "data" for a dataset.
_ID = re.compile(r"((?!data/)[-\w]{2,}/)*[-\w]+-v(0|[1-9][0-9]*)")
_FEATURE = "a Minari dataset"


class MinariFolder:
    """Where a dataset is to go, checked ahead of any play. `provenance` is that of the result."""

    def __init__(self, dataset_id: object, source: EnvSource, provenance: Mapping[str, Any]) -> None:
        if not isinstance(dataset_id, str) or not _ID.fullmatch(dataset_id):
            raise UsageError(
                f"{dataset_id!r} is no id for a Minari dataset; give one such as cartpole/expert-v0, with no "
                "part called 'data', and choose its folder with MINARI_DATASETS_PATH"
            )
        self._minari = _import_minari()
        self._id, self._provenance = dataset_id, provenance
        self._observed = _storable(source.observation_space, f"{source.name}: the observation")
        self._acted = _storable(source.action_space, f"{source.name}: the action")
        with self._writing():
            self._root: Path = self._minari.storage.get_dataset_path()
            self.path = self._root / dataset_id
            self._check_place()
            with self._scratch():  # to learn now if it cannot be written
                pass
        self._spec = None
        try:
            self._spec = spec_of(source)
        except EnvError as error:
            warn(f"{source.name}: Minari will not be able to recover this env from {dataset_id}: {error}")

    def save(self, episodes: Sequence[Trajectory]) -> None:
        """Write the dataset out of Minari's sight, and then move it into place."""
        with self._writing(), self._scratch() as scratch:
            storage = self._new_storage(scratch / "data")
            storage.update_episodes(map(self._buffer, episodes))
            summary = self._minari.EpisodeMetadataCallback()
            storage.update_episode_metadata([summary({"rewards": episode.rewards}) for episode in episodes])
            for file in (scratch / "data").iterdir():
                with file.open("rb+") as written:
                    os.fsync(written.fileno())
            self._check_place()
            namespace = self._id.rpartition("/")[0]
            if namespace and namespace not in self._minari.namespace.list_local_namespaces():
                self._minari.namespace.create_namespace(namespace)
            scratch.rename(self.path)

    def _check_place(self) -> None:
        if os.path.lexists(self.path):
            raise FileError(
                f"{self.path}: the Minari dataset {self._id} exists already; give another version, or remove "
                f"it with: minari delete {self._id}"
            )
        for parent in Path(self._id).parents[:-1]:
            if (folder := self._root / parent).is_file() or (folder / "data").exists():
                raise FileError(f"{folder}: this is a dataset or a file, not a namespace; choose another id")

    @contextlib.contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise FileError(
                f"cannot write the Minari dataset {self._id}: {error}; "
                "choose another folder with MINARI_DATASETS_PATH"
            ) from None

    @contextlib.contextmanager
    def _scratch(self) -> Iterator[Path]:
        folder = self._root.absolute() / f".{secrets.token_hex(6)}.partial"
        try:
            folder.mkdir()
            yield folder
        finally:
            shutil.rmtree(folder, ignore_errors=True)

    def _new_storage(self, folder: Path) -> Any:
        new = self._minari.dataset.minari_storage.MinariStorage.new
        # Images would be stored as JPEG. 0.5.2 knows no such thing, but later releases must be told so.
        lossless = {"jpeg_encoding": False}
        is_option = "jpeg_encoding" in inspect.signature(new).parameters
        storage = new(
            folder, self._observed, self._acted, self._spec, "hdf5", **lossless if is_option else {}
        )
        about = {
            "dataset_id": self._id,
            "minari_version": self._minari.__version__,
            "algorithm_name": str(self._provenance.get("trainer") or self._provenance["model"]),
            "description": f"{self._provenance['model']} in {self._provenance['env']}, by policyrunner",
            "policyrunner": dict(self._provenance),
        }
        storage.update_metadata(about if is_option else about | lossless)
        return storage

    def _buffer(self, episode: Trajectory) -> Any:
        infos: dict[str, Any] = {} if episode.masks is None else {"action_mask": _padded(episode.masks)}
        if episode.outputs:
            infos["outputs"] = {_escaped(name): _padded(rows) for name, rows in episode.outputs.items()}
        return self._minari.data_collector.EpisodeBuffer(
            seed=episode.seed,
            observations=_nested(self._observed, episode.observations),
            actions=_nested(self._acted, episode.actions),
            rewards=episode.rewards,
            terminations=episode.terminated,
            truncations=episode.truncated,
            infos=infos,
        )


def _import_minari() -> Any:
    minari = require("minari", "minari", _FEATURE)
    if minari.__version__ == "0.5.3" or minari.__version__.startswith(("0.3", "0.4", "0.5.0", "0.5.1")):
        raise MissingExtraError(
            f"{_FEATURE} needs Minari 0.5.2 or 0.5.4 and up, which store every image whole, not "
            f"{minari.__version__}; install it with: pip install 'policyrunner[minari]'"
        )
    for module in ("h5py", "PIL", "minari.namespace"):  # Minari imports these only once it writes
        require(module, "minari", _FEATURE)
    return minari


def _is_storable(space: Space) -> bool:
    if isinstance(space, spaces.Dict | spaces.Tuple):
        return True
    return type(space) is spaces.Text or (isinstance(space, LEAF_TYPES) and size_of(space) > 0)


def _storable(space: Space, what: str) -> Space:
    """A space without the entries of a Dict that Minari has no form for, such as MiniGrid's mission."""
    if not _is_storable(space):
        raise UsageError(f"{what} is {space}, which Minari cannot store; leave it out with a wrapper")
    if isinstance(space, spaces.Tuple):
        return spaces.Tuple(_storable(part, f"{what}[{n}]") for n, part in enumerate(space))
    if not isinstance(space, spaces.Dict):
        return space
    kept = []
    for key, part in space.items():
        if not isinstance(key, str) or not re.fullmatch(r"(?!\.$)[^/\0]+", key):
            raise UsageError(
                f"{what} has the key {key!r}, which Minari cannot store; rename it with a wrapper, to text "
                "without a slash, or use record="
            )
        if _is_storable(part):
            kept.append((key, _storable(part, f"{what}[{key!r}]")))
        else:
            warn(
                f"{what}[{key!r}] is left out of the dataset, as Minari cannot store a {type(part).__name__}"
            )
    return spaces.Dict(kept)


def _nested(space: Space, columns: Mapping[Any, Array]) -> Any:
    found = (columns[path] for path in paths(space).values())
    return assemble(space, (rows.tolist() if rows.dtype == object else rows for rows in found))


def _padded(rows: Array) -> Array:
    """Minari's infos have a row for each observation. No decision was made at the last."""
    return np.concatenate([rows, np.full_like(rows[:1], np.nan if rows.dtype.kind == "f" else 0)])


def _escaped(name: str) -> str:
    """A name that HDF5 does not take for a path."""
    return "%2E" if name == "." else name.replace("%", "%25").replace("/", "%2F").replace("\0", "%00")
