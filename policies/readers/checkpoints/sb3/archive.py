"""The zip that `model.save` writes, also where it has been unpacked, or zipped again inside a folder."""

import contextlib
import io
import os
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from policyrunner.policies.errors import ModelError, naming
from policyrunner.policies.readers.checkpoints.given import Given, Translation
from policyrunner.policies.readers.checkpoints.sb3.actors import build_actor
from policyrunner.policies.readers.checkpoints.sb3.critics import build_critic, has_critic
from policyrunner.policies.readers.checkpoints.sb3.network import Network
from policyrunner.policies.readers.checkpoints.sb3.saved import HER_ENTRIES, VERSION_MEMBER, Saved, read_saved
from policyrunner.policies.readers.checkpoints.sb3.spaces import text_of
from policyrunner.policies.readers.checkpoints.tensors import Tensor, read_torch
from policyrunner.policies.readers.facts import Facts
from policyrunner.policies.support.archives import AGAIN, Archive
from policyrunner.policies.support.files import read_bytes

_WEIGHTS = "policy.pth"
_OF_VERSION_2 = "parameter_list"
_NORMALISED = "it was trained under VecNormalize, whose statistics are not in the zip"
_MASK_LIKE = re.compile("mask|(legal|avail|available|valid).?actions", re.IGNORECASE)


def read(given: Given) -> Translation | None:
    """A model by itself."""
    found = read_model(given)
    return None if found is None else found[0]


def is_model(given: Given) -> bool:
    """Whether a file or a folder is one, by the names of its members."""
    with _opened(given) as archive:
        return archive is not None


def read_model(given: Given) -> tuple[Translation, Saved] | None:
    """A model, and what else its zip says; None if the file is no such zip."""
    with naming(given.name), _opened(given) as archive:
        if archive is None:
            return None
        if _OF_VERSION_2 in archive.names:
            raise ModelError(
                "this is a model of Stable-Baselines 2 (TensorFlow), which we do not read; export it to ONNX "
                "with tf2onnx, or copy its get_parameters() into a model of Stable-Baselines3"
            )
        saved = read_saved(archive)
        net = Network(_weights(archive), saved, given.limits)
        actor = build_actor(net)
        critic = build_critic(net, actor) if given.critic and has_critic(net) else {}
        model = net.to_proto(actor.outputs | critic)
    contract = {
        "observation_space": text_of(saved.observed),
        "action_space": saved.acted.from_zero or saved.acted.text,
        "inputs": net.fed,
        "action": actor.action,
    }
    if saved.acted.from_zero:  # the trainer ignores `start`, and gave its env the indices from 0
        contract["action"] = actor.action | {"includes_start": True}
    is_unmasked = saved.family != "MaskablePPO" and saved.acted.kind != "Box"
    if is_unmasked and any(map(_MASK_LIKE.search, saved.observed)):
        contract["mask"] = {"use": False}  # the policy only looks at that entry
    facts = Facts(
        trainer=saved.trainer,
        joined=HER_ENTRIES if saved.is_old_her else (),
        unmasked=is_unmasked,
        statistics_doubt=_NORMALISED if saved.had_vec_normalize else None,
    )
    files = (given.path, *_unpacked(given.path)) if given.path else ()
    return Translation(model, facts, contract, files, has_critic=has_critic(net) and not critic), saved


@contextlib.contextmanager
def _opened(given: Given) -> Iterator[Archive | None]:
    is_folder = given.path is not None and given.path.is_dir()
    with _zipped(given) if is_folder else given.open() as stream:
        archive = Archive.open(stream, given.name, given.limits)
        names = set(archive.names if archive else ())
        folders = [
            folder
            for folder in (name.removesuffix("data") for name in names if re.fullmatch("([^/]+/)?data", name))
            if any(folder + member in names for member in (_WEIGHTS, VERSION_MEMBER, _OF_VERSION_2))
        ]
        yield archive.within(min(folders)) if archive and (len(folders) == 1 or "" in folders) else None


def _unpacked(folder: Path) -> list[Path]:
    """The members that we need, if it is a model that has been unpacked, as Safari does to a download."""
    files = [folder / name for name in ("data", _WEIGHTS, VERSION_MEMBER)]
    return files if all(map(os.path.isfile, files)) else []


def _zipped(given: Given) -> io.BytesIO:
    with zipfile.ZipFile(stream := io.BytesIO(), "w") as archive:
        for file in _unpacked(given.path) if given.path else ():
            archive.writestr(file.name, read_bytes(file, "model", given.limits.file_bytes))
    return stream


def _weights(archive: Archive) -> dict[str, Any]:
    found = read_torch(archive.stream(_WEIGHTS), f"{archive.name}, member {_WEIGHTS!r}", archive.limits)
    entries = found.items() if isinstance(found, dict) else ()
    weights = {key: value for key, value in entries if isinstance(key, str) and isinstance(value, Tensor)}
    if not weights:
        raise ModelError(f"its member {_WEIGHTS!r} holds no weights; {AGAIN}")
    return weights
