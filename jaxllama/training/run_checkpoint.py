"""Moves a `Trainer`'s state between the mesh and an Orbax checkpoint that any mesh can read.

Each trained tensor is one Zarr array of (3, *shape), under its stored name and without padding: its
weights, then AdamW's means and variances. Orbax writes the metadata. Each process writes the chunks
that its own devices hold, and reads only those that they need. So no host ever has more than its
devices' shards of one tensor.

Orbax's own sharded save would store the padding, and would wait for a process that has failed.
"""

import collections
import contextlib
import functools
import itertools
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxllama.checkpoint import LazyTensor, manifest, placement
from jaxllama.checkpoint.lazy import Index, Lazy
from jaxllama.checkpoint.writers import orbax_writer
from jaxllama.distributed import hosts, sharding
from jaxllama.distributed.sharding import Parameter
from jaxllama.errors import CheckpointError
from jaxllama.training.trainer import Kind, Trainer
from jaxllama.utils.files import fsync_all, read_json, reading, write_json

Shapes = Mapping[str, tuple[int, ...]]  # of the trained tensors, by their stored names

_KINDS: tuple[Kind, ...] = ("weights", "means", "variances")
_FLOAT = np.dtype("<f4")
_CHUNK_VALUES = 2**22  # of each kind, as far as halving a chunk can bring it
_LOSSES = "losses.json"


class Saved(NamedTuple):
    """A checkpoint whose checksums are verified, and whose tensors are not yet read."""

    tensors: Mapping[str, LazyTensor]
    losses: list[float]  # one for each step so far
    held_out: dict[int, float]  # by step


class _Block(NamedTuple):
    """A box of the array `name`, and where it lies in another array."""

    name: str
    start: np.ndarray
    size: np.ndarray
    at: np.ndarray

    @property
    def own(self) -> Index:
        return tuple(map(slice, self.start.tolist(), (self.start + self.size).tolist()))

    @property
    def there(self) -> Index:
        return tuple(map(slice, self.at.tolist(), (self.at + self.size).tolist()))


class State:
    """Every process must make the same calls. `parameters` has each of the trainer's paths."""

    def __init__(self, trainer: Trainer, parameters: Mapping[str, Parameter], shapes: Shapes):
        self._trainer = trainer
        self._blocks = {path: list(_unpadded(parameters[path], shapes)) for path in trainer.paths}
        # A weight that several modules share is there only once.
        self.shapes = {b.name: shapes[b.name] for own in self._blocks.values() for b in own}

    def save(
        self,
        folder: Path,
        losses: list[float],
        held_out: dict[int, float],
        writing: Callable[[], contextlib.AbstractContextManager[None]],
    ) -> None:
        """Fills a new folder. `writing` makes an `Error` of the system's."""
        arrays = {name: ((len(_KINDS), *shape), _FLOAT) for name, shape in self.shapes.items()}
        with hosts.together(), writing():
            if hosts.index() == 0:
                orbax_writer.save_metadata(folder, arrays)
        written: set[str] = set()
        chunks: dict[str, list[int]] = {}
        for (turn, path), kind in itertools.product(enumerate(self._blocks), _KINDS):
            array = self._trainer.get(kind, path)  # the moments lie as the weights do
            if kind == "weights":
                chunks |= self._chunk_shapes(path, array)
            with hosts.together(), writing():
                written |= self._append(folder, path, array, chunks, turn)
        with hosts.together(), writing():
            for name in written:
                fsync_all(folder / name)
            own = {name: manifest.measure(folder / name) for name in written}
        measured = collections.ChainMap(*hosts.gather(own))
        with hosts.together(), writing():
            if hosts.index() == 0:
                for name, chunk in chunks.items():
                    orbax_writer.update_metadata(folder / name, chunks=[len(_KINDS), *chunk])
                write_json(folder / _LOSSES, {"losses": losses, "held_out": held_out})
                manifest.write(folder, measured=measured)

    def _chunk_shapes(self, path: str, array: jax.Array) -> dict[str, list[int]]:
        """For each of the path's stored tensors, so that no chunk spans two devices."""
        starts = collections.defaultdict(list)
        for index in array.sharding.devices_indices_map(array.shape).values():
            for block in _within(self._blocks[path], index, array.shape):
                starts[block.name].append(block.start)
        chunks = {}
        for name, own in starts.items():
            step = np.gcd.reduce(own)
            chunks[name] = chunk = np.where(step, step, self.shapes[name]).tolist()
            for axis in range(len(chunk)):
                while math.prod(chunk) > _CHUNK_VALUES and chunk[axis] % 2 == 0:
                    chunk[axis] //= 2
        return chunks

    def _append(
        self, folder: Path, path: str, array: jax.Array, chunks: dict[str, list[int]], turn: int
    ) -> set[str]:
        """Adds one kind to this process's chunks, and gives their names.

        Devices that hold the same values take turns, so that all replicas' hosts write.
        """
        copies = array.sharding.num_devices * math.prod(array.sharding.shard_shape(array.shape))
        copies, written = copies // array.size, set()
        for shard in array.addressable_shards:
            parts = [
                (block, part)
                for block in _within(self._blocks[path], shard.index, array.shape)
                for shape in [self.shapes[block.name]]
                for part in _within(_grid(shape, chunks[block.name]), block.own, shape)
            ][(shard.replica_id + turn) % copies :: copies]
            held: Any = placement.copy_to_host(shard.data) if parts else None
            for block, part in parts:
                data = np.zeros(chunks[block.name], _FLOAT)  # at an edge too, Zarr stores it all
                data[part.own] = held[block.there][part.there]
                written.add(name := f"{block.name}/0.{part.name}")
                with (folder / name).open("ab") as file:
                    file.write(data.data)
        return written

    def restore(self, tensors: Mapping[str, LazyTensor]) -> None:
        def read(path: str, i: int, shape: tuple[int, ...], index: Index) -> np.ndarray:
            out = np.zeros(_bounds(index, shape)[1], _FLOAT)
            for block in _within(self._blocks[path], index, shape):
                out[block.there] = tensors[block.name][slice(i, i + 1), *block.own][0]
            return out

        for path in self._blocks:
            for i, kind in enumerate(_KINDS):
                old = self._trainer.get(kind, path)
                with hosts.together():
                    own = functools.partial(read, path, i, old.shape)
                    new = jax.make_array_from_callback(old.shape, old.sharding, own)
                # Waiting keeps the host from running ahead of the transfers with the whole state.
                self._trainer.set(kind, path, jax.block_until_ready(new))


def stored_bytes(shapes: Shapes) -> int:
    return len(_KINDS) * _FLOAT.itemsize * sum(map(math.prod, shapes.values()))


def open_checkpoint(folder: Path, shapes: Shapes) -> Saved:
    """Each process verifies a share of the files."""
    advice = "Restore it, or delete it to train again from the start."
    with hosts.together():
        try:
            is_old = (folder / "factors").exists()
            listing = manifest.find(folder) if is_old else manifest.read(folder)
            for name in list(listing.checksums)[hosts.index() :: hosts.count()]:
                if not ((folder / name).is_file() and listing.matches(name)):
                    raise ValueError(f"{name} is lost or changed")
            saved = _open_vectors(folder, shapes) if is_old else _open(folder, shapes, advice)
            found = {name: tensor.shape[1:] for name, tensor in saved.tensors.items()}
            if found != shapes or len(saved.losses) != int(folder.name):
                raise ValueError("it has the wrong size")
        except Exception as e:  # Orbax and TensorStore raise many types
            cause = str(e).partition("\n")[0]
            raise CheckpointError(f"{folder} is damaged ({cause:.120}). {advice}") from None
    return saved


def _open(folder: Path, shapes: Shapes, advice: str) -> Saved:
    def read(array: Path, zarray: dict[str, Any], index: Index) -> np.ndarray:
        shape, chunk = zarray["shape"], zarray["chunks"]
        out = np.empty(_bounds(index, shape)[1], _FLOAT)
        for part in _within(_grid(shape, chunk), index, shape):
            with reading(array / part.name, advice, CheckpointError):
                file = np.memmap(array / part.name, _FLOAT, "r", shape=tuple(chunk))
            out[part.there] = file[part.own]
        return out

    tensors = {}
    for name in shapes:
        zarray = json.loads((folder / name / ".zarray").read_text())
        own = functools.partial(read, folder / name, zarray)
        tensors[name] = Lazy(tuple(zarray["shape"]), _FLOAT, own)
    record = read_json(folder / _LOSSES)
    held_out = {int(step): loss for step, loss in record["held_out"].items()}
    return Saved(tensors, record["losses"], held_out)


def _open_vectors(folder: Path, shapes: Shapes) -> Saved:
    """Versions 1 and 2 have each kind as one vector, with the tensors sorted by name."""
    arrays, names = orbax_writer.restore_arrays(folder), sorted(shapes)
    vectors = np.stack([arrays[kind] for kind in ("factors", "means", "variances")])
    ends = np.cumsum([math.prod(shapes[name]) for name in names])
    parts = zip(names, np.split(vectors, ends[:-1], axis=1), strict=True)
    tensors = {name: part.reshape(len(_KINDS), *shapes[name]) for name, part in parts}
    # The first row only keeps the array from being empty.
    held_out = {int(step): loss for step, loss in arrays["held_out"][1:].tolist()}
    return Saved(tensors, arrays["losses"].tolist(), held_out)


def _unpadded(parameter: Parameter, shapes: Shapes) -> Iterator[_Block]:
    """The stored tensors' blocks, and where each lies in the parameter's array on the mesh."""
    is_split = np.array([bool(sharding.RULES[axis]) for axis in parameter.axes])
    stage_rows = parameter.local_shape[0] * (parameter.shards if is_split[0] else 1)
    for stage, name in enumerate(parameter.stored):
        if name is None:
            continue
        for shard in range(parameter.shards if parameter.is_split else 1):
            at = is_split * parameter.local_shape * shard
            at[0] += stage * stage_rows
            yield _Block(name, *_bounds(parameter.part(shard), shapes[name]), at)


def _grid(shape: Iterable[int], chunk: list[int]) -> Iterator[_Block]:
    """A Zarr array's chunks, named as their files are."""
    size = np.array(chunk)
    for place in np.ndindex(*-(np.array(shape) // -size)):
        yield _Block(".".join(map(str, place)), 0 * size, size, size * place)


def _within(blocks: Iterable[_Block], index: Index, shape: Iterable[int]) -> Iterator[_Block]:
    """What lies of the blocks in `other[index]`, and where in that. `shape` is the other's."""
    low, size = _bounds(index, shape)
    for block in blocks:
        first, end = np.maximum(block.at, low), np.minimum(block.at + block.size, low + size)
        if (first < end).all():
            yield _Block(block.name, block.start + first - block.at, end - first, first - low)


def _bounds(index: Index, shape: Iterable[int]) -> tuple[np.ndarray, np.ndarray]:
    """A box's start and its size."""
    start, stop = np.array([part.indices(n)[:2] for part, n in zip(index, shape, strict=True)]).T
    return start, stop - start
