"""Runs groups of prompts through the step, each group in pages that it borrows from the cache."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxllama.distributed import hosts
from jaxllama.engine.input_batch import Batch, BatchShape, Piece, pack
from jaxllama.engine.request import Request
from jaxllama.engine.turns import Borrowed, Turns
from jaxllama.errors import SettingError
from jaxllama.frontend.llm_engine import LLMEngine
from jaxllama.model import pages_for
from jaxllama.superposed import step
from jaxllama.superposed.beam import Beam, empty_pairs
from jaxllama.superposed.ngrams.store import index_for
from jaxllama.superposed.options import MOST_PAIRS, SuperposedOptions
from jaxllama.superposed.results import Drafts
from jaxllama.utils.arithmetic import bucket, ceil_div


def superpose(
    engine: LLMEngine, requests: list[Request], options: SuperposedOptions
) -> Iterator[Drafts]:
    """The results in order."""
    if engine.guesser is not None:
        raise SettingError(
            "Superposed decoding cannot use a speculative draft. Load the model without draft."
        )
    reader, turns = engine.input_processor, engine.turns()
    index = index_for(options.ngrams, reader.tokenizer) if options.ngrams else None
    hosts.agree(
        prompts=[
            (request.prompt, request.end, request.options.temperature) for request in requests
        ],
        **vars(options),
    )
    rules = step.SearchRules(
        n_tokens=reader.n_tokens,
        eos_ids=reader.eos_ids,
        n_candidates=options.n_candidates(reader.config.vocab_size),
        states=bool(options.hidden_states),
    )
    rows = _rows_per_replica(turns, requests, int(options.n_drafts) * rules.n_candidates)
    shape = BatchShape(tokens=rows, rows=rows, pages=pages_for(reader.max_seq_len))
    size = min(rows * turns.capacity.replicas, turns.capacity.rows)
    done, warned = 0, False
    while group := requests[done : done + size]:
        beams = [Beam(request, options, index if options.mode else None) for request in group]
        pages = min(rows, len(group)) * pages_for(max(request.end for request in group))
        with turns.borrow(pages) as borrowed:
            _Group(turns, borrowed, beams, shape, rules).run(options)
        if any(beam.running for beam in beams):  # the cache was lost
            continue
        done += len(group)
        if not warned and any(beam.alive and beam.request.cut_by_context for beam in beams):
            warned = True
            reader.warn_of_cut(stacklevel=3)
        yield from (beam.result(reader) for beam in beams)


def _rows_per_replica(turns: Turns, requests: list[Request], pairs: int) -> int:
    capacity, longest = turns.capacity, max((request.end for request in requests), default=1)
    wanted = bucket(ceil_div(len(requests), capacity.replicas), turns.model.backend.buckets.decode)
    searched = max(1, MOST_PAIRS // (pairs * capacity.replicas))
    return min(wanted, searched, capacity.rows_per_replica, capacity.pages // pages_for(longest))


class _Group:
    """Beam i is row i of every step, counting through the replicas."""

    def __init__(
        self,
        turns: Turns,
        borrowed: Borrowed,
        beams: list[Beam],
        shape: BatchShape,
        rules: step.SearchRules,
    ) -> None:
        self._turns, self._borrowed, self._beams = turns, borrowed, beams
        self._shape, self._rules = shape, rules
        self._rows = shape.rows * turns.capacity.replicas
        self._temperature = np.ones(self._rows, np.float32)
        self._temperature[: len(beams)] = [beam.request.options.temperature for beam in beams]
        free = [iter(pages) for pages in borrowed.pages]
        self._pages = [
            list(itertools.islice(free[i // shape.rows], pages_for(beam.request.end)))
            for i, beam in enumerate(beams)
        ]

    def run(self, options: SuperposedOptions) -> None:
        answers = self._prefill()
        idle = empty_pairs(options, self._rules.n_candidates).values()
        while running := {i: beam for i, beam in enumerate(self._beams) if beam.running}:
            offers = {i: beam.offer(answers[i]) for i, beam in running.items()}
            fields = zip(*(offers.get(i, idle) for i in range(self._rows)), strict=True)
            pairs = step.Pairs(*map(np.stack, fields))  # type: ignore[arg-type]
            # A draft's last token is chosen, but never fed. The mix stands in for the token here.
            fed = {
                i: Piece([0], beam.length, self._pages[i], decoding=True)
                for i, beam in running.items()
                if beam.length + 1 < beam.request.end
            }
            if fed:
                best, candidates = self._call(
                    step.advance, pairs, self._pack(fed, self._shape).rows
                )
                answers = {i: _row(candidates, i) for i in fed}
            else:
                best = jax.device_get(self._turns.run(step.search, pairs, rules=self._rules))
            for i, beam in running.items():
                beam.accept(_row(best, i), self._rules.eos_ids)

    def _prefill(self) -> dict[int, step.Candidates]:
        """By row, the answer to its prompt's last token."""
        sizes = self._turns.model.backend.buckets.prefill
        prompts = [beam.request.prompt for beam in self._beams]
        done = [0] * len(prompts)
        answers: dict[int, step.Candidates] = {}
        while fed := self._next_pieces(prompts, done, sizes[-1]):
            totals = [0] * self._turns.capacity.replicas
            for i, piece in fed.items():
                done[i] += len(piece.tokens)
                totals[i // self._shape.rows] += len(piece.tokens)
            shape = self._shape._replace(tokens=bucket(max(totals), sizes))
            candidates = self._call(step.prefill, self._pack(fed, shape))
            answers |= {i: _row(candidates, i) for i in fed}
        return answers

    def _next_pieces(
        self, prompts: Sequence[list[int]], done: Sequence[int], budget: int
    ) -> dict[int, Piece]:
        room, pieces = [budget] * self._turns.capacity.replicas, {}
        for i, (prompt, start) in enumerate(zip(prompts, done, strict=True)):
            replica = i // self._shape.rows
            if tokens := prompt[start : start + room[replica]]:
                pieces[i] = Piece(tokens, start, self._pages[i])
                room[replica] -= len(tokens)
        return pieces

    def _pack(self, fed: dict[int, Piece], shape: BatchShape) -> Batch:
        pieces = [fed.get(i, Piece()) for i in range(self._rows)]
        return pack([pieces[i : i + shape.rows] for i in range(0, self._rows, shape.rows)], shape)

    def _call(self, function: Any, *inputs: Any) -> Any:
        outputs = self._borrowed.run(function, *inputs, self._temperature, rules=self._rules)
        return jax.device_get(outputs)


def _row(batch: Any, i: int) -> Any:
    return type(batch)(*(None if x is None else x[i] for x in batch))
