"""From whatever a user gives as a policy to one self-contained model: untouched, or a checkpoint's graph."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import onnx

from policyrunner.policies.errors import ModelError, OwnNetworkError
from policyrunner.policies.graphs.weights import put_in, take_out
from policyrunner.policies.limits import Limits
from policyrunner.policies.readers.baselines import is_baseline, names_baseline, why_no_model
from policyrunner.policies.readers.facts import Network, Question
from policyrunner.policies.readers.hub import Address, Repository, address_of
from policyrunner.policies.readers.identify import identify_container
from policyrunner.policies.readers.live import Live, read_live
from policyrunner.policies.readers.onnx_files import graph_tensors, parse, parse_whole, serialize, tensors_of
from policyrunner.policies.support.files import PathLike, as_path, read_bytes
from policyrunner.tensors.errors import UsageError

if TYPE_CHECKING:
    from policyrunner.policies.readers.checkpoints.given import Given

SourceLike: TypeAlias = PathLike | bytes | onnx.ModelProto | Live

_STARTS = (b"PK\3\4", b"PK\5\6", b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5")  # of zips and pickles


@dataclass(frozen=True)
class Source:
    """A model as its author wrote it, with any external data taken in.

    Its large tensors are held once, in `weights`, and every graph made from it shares them.
    """

    name: str
    sha256: str  # of the contents, which is the file's own unless it has external data
    files: tuple[Path, ...]  # the model file, then its data files
    rest: bytes = field(repr=False)  # the outline, serialized
    weights: tuple[bytes, ...] = field(repr=False)
    questions: tuple[Question, ...] = ()
    given: "Given | None" = None  # kept where other settings of `Network` would give another graph
    address: Address | None = None  # with its commit, if it came from the Hugging Face hub
    # Where the graph leaves a critic out, this reads the model again with it.
    read_critic: "Callable[[], Source] | None" = field(default=None, repr=False, compare=False)

    def with_network(self, network: Network) -> "Source":
        """The model as these settings read it, on top of its own; itself if they say nothing new."""
        own = Network() if self.given is None else self.given.network
        if (network := own.overridden(network)) == own:
            return self
        if self.given is None:
            raise OwnNetworkError(
                f"{self.name}: this file describes its own network; leave out the `network.` settings"
            )
        source = _read_checkpoint(replace(self.given, network=network))
        return replace(source, name=self.name, address=self.address)

    def with_critic(self) -> "Source":
        """The model with the outputs of its checkpoint's critic, for which that is read again."""
        return self if self.read_critic is None else replace(self.read_critic(), name=self.name)

    @property
    def outline(self) -> onnx.ModelProto:
        """A fresh copy of the model, without the contents of its large tensors."""
        return parse(self.rest, self.name)

    @property
    def proto(self) -> onnx.ModelProto:
        """A fresh copy of the whole model."""
        proto = self.outline
        put_in(tensors_of(proto), self.weights)
        return proto


def read_source(model: SourceLike, limits: Limits, network: Network | None = None) -> Source:
    """Read a model or a checkpoint, or say what the thing is instead."""
    if is_baseline(model):
        raise UsageError(why_no_model(model))
    network = network or Network()
    if isinstance(model, onnx.ModelProto):
        source = _read_onnx(serialize(model, "<model>"), "<model>", limits)
    elif isinstance(model, bytes | bytearray | memoryview):
        source = _read_place(bytes(model), "<bytes>", limits, network)
    elif not isinstance(model, str | os.PathLike):
        source = _read_live(model, limits)
    elif (address := address_of(model)) is None:
        source = _read_path(model, limits, network)
    else:
        repository = Repository(address, limits)
        source = _read_place(repository.fetch_policy(), str(address), limits, network, repository.fetch_data)
        source = replace(source, address=repository.pinned)
    return source.with_network(network)


def _read_live(model: Live, limits: Limits) -> Source:
    name, proto, with_critic = read_live(model, limits)
    again = with_critic and functools.partial(_read_built, with_critic, name, limits)
    return replace(_read_onnx(serialize(proto, name), name, limits), read_critic=again)


def _read_built(build: Callable[[], onnx.ModelProto], name: str, limits: Limits) -> Source:
    return _read_onnx(serialize(build(), name), name, limits)


def _read_path(path: PathLike, limits: Limits, network: Network) -> Source:
    try:
        return _read_place(as_path(path), os.fspath(path), limits, network)
    except ModelError as error:
        if isinstance(path, str) and names_baseline(path):
            error.args = (f"{error}. To play the baseline {path}, rename this, or work in another folder",)
        raise


def _read_place(
    place: Path | bytes,
    name: str,
    limits: Limits,
    network: Network,
    fetch: Callable[[Path], object] | None = None,
) -> Source:
    if _is_container(place):
        from policyrunner.policies.readers.checkpoints.given import Given

        return _read_checkpoint(Given(name, place, limits, network))
    if isinstance(place, bytes):
        return _read_onnx(place, name, limits)
    if os.path.isfile(place):
        limits.check("file_bytes", place.stat().st_size, name)
    return _read_onnx(read_bytes(place, "model", limits.file_bytes), name, limits, place, fetch)


def _is_container(place: Path | bytes) -> bool:
    """Whether it is a folder, a zip, a pickle or a safetensors file. No ONNX file starts as those do."""
    start = place[:9] if isinstance(place, bytes) else b""
    if isinstance(place, Path):
        if not os.path.isfile(place):
            return os.path.isdir(place)
        with contextlib.suppress(OSError), place.open("rb") as file:
            start = file.read(9)
    return start.startswith(_STARTS) or start[4:] == b"\0\0\0\0{"


def _read_checkpoint(given: "Given") -> Source:
    from policyrunner.policies.readers.checkpoints import read_checkpoint

    if (found := read_checkpoint(given)) is None:
        raise ModelError(f"{given.name}: this is {identify_container(given.place, given.name, given.limits)}")
    source = _read_onnx(serialize(found.model, given.name), given.name, given.limits)
    files = found.files or tuple(filter(None, [given.path]))
    kept = None if found.questions is None else given
    again = functools.partial(_read_critic, given, source.sha256) if found.has_critic else None
    return replace(source, files=files, questions=found.questions or (), given=kept, read_critic=again)


def _read_critic(given: "Given", sha256: str) -> Source:
    if given.path and (not given.path.exists() or _read_checkpoint(given).sha256 != sha256):
        raise ModelError(
            f"{given.name}: its critic is read on request, but the checkpoint has changed or gone since it "
            "was loaded; load it again"
        )
    return _read_checkpoint(replace(given, critic=True))


def _read_onnx(
    data: bytes,
    name: str,
    limits: Limits,
    path: Path | None = None,
    fetch: Callable[[Path], object] | None = None,
) -> Source:
    proto, data, files = parse_whole(data, name, limits, path, fetch)
    sha256 = hashlib.sha256(data).hexdigest()
    del data
    weights = tuple(take_out(graph_tensors(proto.graph)))
    return Source(name, sha256, (path, *files) if path else (), serialize(proto, name), weights)
