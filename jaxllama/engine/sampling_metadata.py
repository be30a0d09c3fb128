"""The sampler's settings for a step: a line for each token that is drawn."""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import numpy as np

from jaxllama.distributed import sharding
from jaxllama.engine.request import Row
from jaxllama.model import Transformer
from jaxllama.sampling.adjustments import Adjustments
from jaxllama.sampling.options import Options
from jaxllama.sampling.sampler import Sampling, Settings

FillMasks = Callable[[Row, np.ndarray], None]  # writes those of a constrained row's lines

_UNUSED = (Options(temperature=0), 0)


class Lines(NamedTuple):
    settings: Settings
    first: dict[Row, int]  # of each row's lines


class LineMaker:
    def __init__(self, model: Transformer) -> None:
        self._replicas, self._vocab_size = model.backend.replicas, model.config.vocab_size
        self._whole = sharding.placed(model.backend.mesh)
        self._unadjusted: dict[int, Adjustments] = {}  # on the devices, by their number of lines

    def unused(self, size: int) -> Settings:
        """To compile with."""
        count = self._replicas * size
        return Settings(Sampling.of([_UNUSED] * count), Adjustments.zeros(count, self._vocab_size))

    def of(
        self, rows: Sequence[Sequence[Row]], size: int, fill_masks: FillMasks | None = None
    ) -> Lines:
        """From the row of each line, in each replica. Without `fill_masks`, none is constrained."""
        basics, spans = [_UNUSED] * self._replicas * size, {}
        for replica, own in enumerate(rows):
            start = replica * size
            for row, lines in itertools.groupby(own):
                count = len(list(lines))
                spans[row], start = slice(start, start + count), start + count
                basics[spans[row]] = [(row.request.options, row.request.seed)] * count
        adjustments = self._adjustments(spans, len(basics), fill_masks)
        first = {row: lines.start for row, lines in spans.items()}
        return Lines(Settings(Sampling.of(basics), adjustments), first)

    def _adjustments(
        self, spans: dict[Row, slice], count: int, fill_masks: FillMasks | None
    ) -> Adjustments:
        if fill_masks is None and not any(row.request.options.adjusts_logits for row in spans):
            if count not in self._unadjusted:
                zeros = Adjustments.zeros(count, self._vocab_size)
                on_devices = jax.tree.map(lambda x: sharding.from_host(x, self._whole), zeros)
                self._unadjusted[count] = on_devices
            return self._unadjusted[count]
        adjustments = Adjustments.zeros(count, self._vocab_size)
        for row, lines in spans.items():
            request = row.request
            adjustments.set(lines, request.options, len(request.prompt), request.end_ids)
            if request.constraint and fill_masks:
                fill_masks(row, adjustments.constrain(lines))
        return adjustments
