"""Estimates the memory that training takes on each device of a mesh.

The weights and the optimizer's state are exact. The rest bounds XLA's temporaries in the programs
that `make gpu-check` compiles, and in those for a CPU.
"""

import dataclasses
import math
from collections.abc import Iterator, Mapping
from itertools import zip_longest
from typing import NamedTuple

from jaxllama.config import Role
from jaxllama.distributed import sharding
from jaxllama.model.whole_rows import LOGIT_ROWS
from jaxllama.planner.memory import Workload, held_parameters
from jaxllama.utils.arithmetic import ceil_div

_QUERY_BLOCK = 512  # the queries whose scores the reference attention holds at a time


@dataclasses.dataclass(frozen=True, kw_only=True)
class TrainingEstimate:
    """For one device."""

    sizes: dict[str, int]  # of the mesh
    rows: int  # in one pass of a replica
    checkpointing: bool
    weight_bytes: int  # of the model, with its adapter
    trained_bytes: int  # of those, the ones that are trained
    master_bytes: int
    gathered_bytes: int  # the weights as a pass takes them, and their gradient until it is split
    activation_bytes: int
    logit_bytes: int
    input_bytes: int  # of the activations, the blocks' inputs, which even checkpointing keeps

    @property
    def gradient_bytes(self) -> int:
        return self.master_bytes

    @property
    def moment_bytes(self) -> int:
        return 2 * self.master_bytes

    @property
    def resident_bytes(self) -> int:
        return self.weight_bytes + self.master_bytes + self.gradient_bytes + self.moment_bytes

    @property
    def working_bytes(self) -> int:
        return self.gathered_bytes + self.activation_bytes + self.logit_bytes

    @property
    def step_bytes(self) -> int:
        return self.resident_bytes + self.working_bytes

    @property
    def final_bytes(self) -> int:
        """At the end, when a trained copy of the weights takes the place of the gradient."""
        return self.resident_bytes - self.gradient_bytes + self.trained_bytes

    @property
    def total_bytes(self) -> int:
        return max(self.step_bytes, self.final_bytes)

    @property
    def least_bytes(self) -> int:
        """What is needed whatever the compiler does, and whatever a user's modules compute."""
        return max(self.resident_bytes + self.input_bytes, self.final_bytes)

    @property
    def ample_bytes(self) -> int:
        """With less than this, a run that may choose takes checkpointing."""
        return self.resident_bytes + 2 * self.working_bytes


class Loaded(NamedTuple):
    """A model that is trained in full, as it now is. Edits may have made it unlike its config."""

    weight_bytes: int  # on one device
    n_params: int  # on the whole mesh, with padding
    n_layers: int


class _Trained(NamedTuple):
    """A kind of trained array."""

    name: str  # of its weight, in the first block if a block has it
    number: int  # on a device
    size: int  # of each, on a device
    itemsize: int
    copies: int  # the devices that hold the same values

    @property
    def gathered_bytes(self) -> int:
        """Of the weight as a pass takes it, unless that is the master weight itself."""
        return self.size * self.itemsize * (self.copies > 1 or self.itemsize < 4)

    @property
    def unsplit_bytes(self) -> int:
        """Of a float32 gradient that its copies have yet to divide between them."""
        return 4 * self.size * (self.copies > 1)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Training:
    model: Workload  # whose `max_seq_len` is the longest row, and whose `rows` run at a time
    ranks: Mapping[str, int] | None = None  # of an adapter, by module. None trains every weight
    pairs: bool = False  # whether each of those rows is really two
    is_gpu: bool = True
    pass_tokens: float = math.inf  # the back end's `training_tokens`
    is_reference: bool = False  # whether it has no kernels, and so widens matrices to float32

    @property
    def width(self) -> int:
        return self.model.max_seq_len

    def on(
        self, sizes: Mapping[str, int], checkpointing: bool, loaded: Loaded | None = None
    ) -> TrainingEstimate:
        config, stages, trained = self.model.config, sizes["stage"], list(self._trained(sizes))
        trained_bytes = sum(x.number * x.size * x.itemsize for x in trained)
        values = sum(x.number * x.size // x.copies for x in trained)
        weight_bytes = trained_bytes + (self.model.on(sizes).weight_bytes if self.ranks else 0)
        blocks = ceil_div(loaded.n_layers if loaded else config.n_layers, stages)
        if loaded:
            weight_bytes = trained_bytes = loaded.weight_bytes
            values = loaded.n_params // math.prod(sizes.values())

        examples, unit = ceil_div(self.model.rows, sizes["data"]), 1 + self.pairs
        rows = unit * examples // count_passes(examples, unit * self.width, self.pass_tokens)
        stream = 4 * rows * self.width * config.dim
        # A stage keeps what it computes while it waits for the others, too.
        batches = max(n for n in range(1, stages + 1) if rows % n == 0)
        passes = blocks * (batches + stages - 1)
        kept, at_once = self._block_bytes(sizes, rows // batches)
        if stages > 1:  # their loop stores each value that XLA would otherwise make again
            kept *= 2
        activations = passes * (stream // batches if checkpointing else kept) + at_once + 4 * stream
        earlier = max(0, passes - 1) / ceil_div(config.n_layers, stages)
        return TrainingEstimate(
            sizes=dict(sizes),
            rows=rows,
            checkpointing=checkpointing,
            weight_bytes=weight_bytes,
            trained_bytes=trained_bytes,
            master_bytes=4 * values,
            gathered_bytes=_gathered_bytes(trained, 0 if checkpointing else earlier),
            activation_bytes=activations,
            logit_bytes=3 * 4 * min(LOGIT_ROWS, rows * self.width) * config.vocab_size,
            input_bytes=max(0, blocks - self._first_trained_layer() - 1) * stream,
        )

    def _trained(self, sizes: Mapping[str, int]) -> Iterator[_Trained]:
        config, ranks = self.model.config, self.ranks
        config = dataclasses.replace(config, tied=False) if ranks else config
        for name, own, names in held_parameters(config, sizes):
            copies = sizes["data"] * (1 if name.startswith("blocks.") else sizes["stage"])
            count, itemsize = len(names), own.dtype_in(self.model.dtype).itemsize
            arrays = [dict(zip(own.axes, own.local_shape, strict=True))]
            if ranks:
                # Together, a device's LoRAs of one kind have the size of one with all their ranks.
                rank = sum(ranks.get(module_of(each), 0) for each in names)
                count, itemsize, arrays = 1, 4, factor_axes(own, rank) if rank else []
            for axes in arrays:
                shards = 1 if any(sharding.RULES[axis] for axis in axes) else sizes["tensor"]
                yield _Trained(name, count, math.prod(axes.values()), itemsize, copies * shards)

    def _first_trained_layer(self) -> int:
        """The backward pass ends there."""
        if not self.ranks or "embed" in self.ranks:
            return 0
        layers = (int(name.split(".")[1]) for name in self.ranks if name.startswith("blocks."))
        return min(layers, default=self.model.config.n_layers)

    def _block_bytes(self, sizes: Mapping[str, int], rows: int) -> tuple[int, int]:
        """What a block keeps for its backward pass, and what it holds during that."""
        config, shards, tokens = self.model.config, sizes["tensor"], rows * self.width
        split = {axis: own.width for axis, own in sharding.splits(config, shards).items()}
        # Where the stages of a block differ in kind, each computes both MLPs.
        stages = zip_longest(*sharding.stage_layers(config.n_layers, sizes["stage"]))
        kinds = [{config.is_sparse(i) for i in own if i is not None} for own in stages]
        dense = 4 * split["ffn"] if any(False in own for own in kinds) else 0
        sparse, tiles = 0, 0
        if moe := config.moe:
            (axis,) = sharding.on_shards(("expert_ffn",), config, shards)
            sparse = 4 * split.get("shared_ffn", 0) + moe.top_k * (4 * config.dim + 6 * split[axis])
            if self.is_gpu or self.is_reference:  # the reference's tiles, which can be half padding
                tiles = (16 if self.ranks else 8) * moe.top_k * (config.dim + split[axis])
        mlps = [dense * (False in own) + sparse * (True in own) for own in kinds]
        rest = 4 * config.dim + 2 * split["heads"] + 2 * split["kv_heads"]
        kept = tokens * (rest + sum(mlps) // len(mlps))
        at_once = tokens * (rest + max(mlps) + tiles)
        if not self._has_fused_attention():
            heads = split["heads"] // config.head_dim
            scores = 3 * heads * rows * min(self.width, _QUERY_BLOCK) * self.width
            kept, at_once = kept + scores * (self.width <= _QUERY_BLOCK), at_once + scores
        matrices = config.dim * (4 * split["heads"] + 3 * split["ffn"])
        if self.is_reference or self.model.formats:
            kept, at_once = kept + matrices * self.is_reference, at_once + matrices
        return 4 * kept, 4 * at_once

    def _has_fused_attention(self) -> bool:
        """As cuDNN's and the CPU's kernels are, which never hold the scores."""
        config, is_half = self.model.config, self.model.dtype.itemsize == 2
        if not self.is_gpu:
            return not self.is_reference
        return is_half and config.head_dim <= 128 and not any(x.window for x in config.layers)


def _gathered_bytes(trained: list[_Trained], kept_share: float) -> int:
    """The embedding's whole gradient lies there while the head and then each block take turns.

    Without checkpointing, so does `kept_share` of the blocks' weights, as they were gathered.
    """
    embed, head, inside = (
        [x for x in trained if x.name.startswith(part)] for part in ("embed", "unembed", "blocks")
    )

    def held(arrays: list[_Trained]) -> int:
        """The weight, its gradient, and that in float32 to be split."""
        return sum(x.size * x.itemsize + x.gathered_bytes + x.unsplit_bytes for x in arrays)

    kept = round(kept_share * sum(x.number * x.gathered_bytes for x in inside))
    return sum(x.unsplit_bytes for x in embed) + kept + max(held(head or embed), held(inside))


def count_passes(examples: int, example_tokens: int, most_tokens: float) -> int:
    """The fewest equal passes in which a replica's examples have at most so many tokens each."""
    even = (n for n in range(1, examples) if examples % n == 0)
    return next((n for n in even if examples // n * example_tokens <= most_tokens), examples)


def module_of(name: str) -> str:
    return name.removesuffix(".weight")


def factor_axes(weight: sharding.Parameter, rank: int) -> list[dict[str, int]]:
    """For a LoRA's `a` and `b`: each logical axis, with its size on one device."""
    axes = list(zip(weight.axes, weight.local_shape, strict=True))
    *stack, outputs, inputs = axes[::-1] if weight.role is Role.EMBEDDING else axes
    return [dict([*stack, ("rank", rank), inputs]), dict([*stack, outputs, ("rank", rank)])]
