"""Runs superposed decoding as requests of the engine's scheduler, one row for each prompt."""

import dataclasses
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxllama.distributed import hosts
from jaxllama.engine.call import ForwardCall
from jaxllama.engine.input_batch import PADDING, BatchRow, BatchShape, build_batch
from jaxllama.engine.model_runner import ModelRunner
from jaxllama.engine.programs import Computation, Snapshot
from jaxllama.engine.request import Request, RequestQueue, Row
from jaxllama.engine.scheduler import ScheduledRow, SchedulerOutput
from jaxllama.errors import SettingError
from jaxllama.frontend.llm_engine import LLMEngine
from jaxllama.model import pages_for
from jaxllama.superposed.beam import Beam
from jaxllama.superposed.ngrams.store import index_for
from jaxllama.superposed.options import SuperposedOptions
from jaxllama.superposed.results import Drafts
from jaxllama.superposed.step import Candidates, Mixes, SearchConfig, superposed_step
from jaxllama.utils.arithmetic import bucket


def superpose(
    engine: LLMEngine, requests: list[Request], options: SuperposedOptions
) -> Iterator[Drafts]:
    """The results in order."""
    if engine.proposer is not None:
        raise SettingError(
            "Superposed decoding cannot use a speculative draft. Load the model without draft."
        )
    engine.programs.check_open()
    hosts.agree(
        prompts=[(r.prompt, r.end, r.options.temperature) for r in requests], **vars(options)
    )
    if not requests:
        return
    has_warned, snapshot = False, engine.programs.snapshot()
    with engine.open_call(snapshot):
        for beam in engine.ordered_outputs(SuperposedCall(engine, snapshot, requests, options)):
            if beam.alive and beam.request.cut_by_context and not has_warned:
                has_warned = True
                engine.input_processor.warn_of_cut(stacklevel=3)
            yield beam.result(engine.input_processor)


class SuperposedCall(ForwardCall[tuple[int, Beam]]):
    needs_last_output = True

    def __init__(
        self,
        engine: LLMEngine,
        snapshot: Snapshot,
        requests: Sequence[Request],
        options: SuperposedOptions,
    ) -> None:
        inputs, shapes = engine.input_processor, engine.shapes
        self._options, self._shapes, self._eos_ids = options, shapes, inputs.eos_ids
        self._index = index_for(options.ngrams, inputs.tokenizer) if options.ngrams else None
        self._beams: dict[Row, Beam] = {}
        rows = bucket(len(requests), shapes.buckets.decode)
        self._most_rows = min(rows, shapes.scheduler.rows_per_replica)

        n_candidates = options.n_candidates(inputs.config.vocab_size)
        config = SearchConfig(
            inputs.n_tokens, inputs.eos_ids, n_candidates, bool(options.hidden_states)
        )
        sizes = shapes.sizes_for(requests, len(requests), minimal=True).tokens
        no_rows, pool = [()] * shapes.scheduler.replicas, engine.runner.kv_cache_shape
        computations = [
            Computation(superposed_step, pool, self._inputs(no_rows, size), {"config": config})
            for size in sizes
        ]
        self._programs = dict(
            zip(sizes, engine.programs.compile(snapshot, computations), strict=True)
        )

        salt = f"superposed {snapshot.version}".encode()
        # After its prompt, a row's cache holds mixes of tokens, which no ids describe.
        rows_of_mixes = (
            dataclasses.replace(r, index=i, is_recomputable=False, max_cache_write=len(r.prompt))
            for i, r in enumerate(requests)
        )
        self._requests = requests
        super().__init__(RequestQueue(object(), salt, max(sizes), samples=False), rows_of_mixes)

    def launch(self, runner: ModelRunner, step: SchedulerOutput) -> Any:
        size = self._shapes.size_of(step, self._programs)
        return runner.execute_on_cache(self._programs[size], *self._inputs(step.by_replica, size))

    def process_outputs(self, step: SchedulerOutput, outputs: Candidates) -> list[Row]:
        finished, rows = [], len(outputs.tokens) // len(step.by_replica)
        for replica, own in enumerate(step.by_replica):
            for i, scheduled in enumerate(own, replica * rows):
                row = scheduled.row
                if not scheduled.reaches_last_token:
                    continue
                if not scheduled.decoding:  # its prompt is done, perhaps again after a lost cache
                    request = self._requests[row.request.index]
                    self._beams[row] = Beam(request, self._options, self._index, self._eos_ids)
                self._beams[row].advance(jax.tree.map(operator.itemgetter(i), outputs))
                if not self._beams[row].running:
                    self.unread.append((row.request.index, self._beams.pop(row)))
                    finished.append(row)
        return finished

    def _inputs(self, by_replica: Sequence[Sequence[ScheduledRow]], size: int) -> tuple[Any, Mixes]:
        shape = BatchShape(size, min(size, self._most_rows), pages_for(self._shapes.max_seq_len))
        count, k = len(by_replica) * shape.rows, self._options.n_drafts
        mixes: Any = Mixes(
            np.full((count, k), PADDING, np.int32),  # type: ignore[arg-type]
            np.zeros((count, k), np.float32),  # type: ignore[arg-type]
            np.ones(count, np.float32),  # type: ignore[arg-type]
        )
        batch_rows: list[list[BatchRow]] = [[] for _ in by_replica]
        for replica, own in enumerate(by_replica):
            for i, scheduled in enumerate(own, replica * shape.rows):
                row, start, decoding = scheduled.row, scheduled.start, scheduled.decoding
                tokens = row.tokens[start : start + scheduled.size]
                batch_rows[replica].append(
                    BatchRow(row.request, tokens, start, row.pages, decoding)
                )
                mixes.temperature[i] = row.request.options.temperature
                if decoding:
                    mixes.tokens[i], mixes.weights[i] = self._beams[row].mix
        return build_batch(batch_rows, shape), mixes
