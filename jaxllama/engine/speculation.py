"""Proposers of draft tokens for speculative decoding: prompt lookup, and a draft model.

Each row tracks how often its draft tokens are accepted, and asks for only as many as should pay.
"""

import abc
import copy
from collections.abc import Sequence

import numpy as np

from jaxllama.engine.input_batch import DraftTokens
from jaxllama.engine.model_runner import (
    ModelRunner,
    PendingOutput,
    StepConfig,
    StepPrograms,
)
from jaxllama.engine.programs import ProgramCache
from jaxllama.engine.request import DraftState, Row
from jaxllama.engine.scheduler import ScheduledRow, SchedulerOutput
from jaxllama.engine.shapes import MAX_DRAFT_TOKENS, Shapes, Sizes
from jaxllama.model import Transformer

_PRIOR = 0.7  # the chance that a draft token is accepted, before any has been tried
_FADE = 0.9  # what is left of the evidence after each round
_IDLE_FADE = 0.98  # and after each plain step, so that a row that has backed off tries again
_NGRAM_SIZES = (6, 3, 2)  # that are looked up, the most telling first


def record_acceptance(state: DraftState, proposed: int, accepted: int) -> None:
    state.proposed += proposed
    state.accepted += accepted
    fade = _FADE if proposed else _IDLE_FADE
    # The tokens after a rejected one say nothing.
    state.recent_accepted = state.recent_accepted * fade + accepted
    state.recent_rejected = state.recent_rejected * fade + (accepted < proposed)


def worthwhile(state: DraftState, cost: float, discount: float = 1.0) -> int:
    """How many draft tokens are likely enough to be accepted to repay `cost` tokens each."""
    accepted, rejected = state.recent_accepted, state.recent_rejected
    chance = (accepted + 2 * _PRIOR) / (accepted + rejected + 2)
    return sum(discount * chance**n > cost for n in range(1, MAX_DRAFT_TOKENS + 1))


class Proposer(abc.ABC):
    @abc.abstractmethod
    def num_draft_tokens(self, row: Row, cost: float) -> int:
        """How many would pay, if verifying one costs `cost` tokens' time."""

    @abc.abstractmethod
    def propose(self, step: SchedulerOutput, programs: StepPrograms) -> DraftTokens:
        """As many for each row as the scheduler has made room for."""

    def compile(self, config: StepConfig, sizes: Sizes) -> StepPrograms:
        """What `propose` will need for a call, on that call's thread."""
        return StepPrograms()

    def with_shapes(self, shapes: Shapes) -> "Proposer":
        """For a KV cache of another size."""
        return self


class NgramProposer(Proposer):
    """Prompt lookup: proposes what followed the row's last tokens when they came up before."""

    def num_draft_tokens(self, row: Row, cost: float) -> int:
        tokens, matched = look_up(row.draft, row.tokens)
        # Two tokens often come up again by chance.
        return worthwhile(row.draft, cost, 0.4 if matched == 2 else 1) if tokens else 0

    def propose(self, step: SchedulerOutput, programs: StepPrograms) -> DraftTokens:
        return {
            s.row: look_up(s.row.draft, s.row.tokens)[0][: s.num_draft_tokens]
            for s in step.rows
            if s.num_draft_tokens
        }


def look_up(state: DraftState, tokens: list[int]) -> tuple[list[int], int]:
    """What followed the row's last n-gram when it last came up, and the size of that n-gram."""
    for end in range(state.indexed, len(tokens)):
        for size in _NGRAM_SIZES:
            if end >= size:
                state.ngram_ends[tuple(tokens[end - size : end])] = end
    state.indexed = len(tokens)
    for size in _NGRAM_SIZES:
        if len(tokens) > size and (start := state.ngram_ends.get(tuple(tokens[-size:]))):
            # A copy that overlaps its source goes round and round.
            following = tokens[start : start + MAX_DRAFT_TOKENS]
            return (following * MAX_DRAFT_TOKENS)[:MAX_DRAFT_TOKENS], size
    return [], 0


class DraftModelProposer(Proposer):
    """Samples with the target's noise, so the nearer its distribution, the more often they agree.

    Its KV cache uses the target's page tables, and catches up only when draft tokens are wanted.
    """

    def __init__(self, model: Transformer, target: Transformer, shapes: Shapes) -> None:
        self.programs, self.runner = ProgramCache(model), ModelRunner(model, shapes)
        self._cost = model.active_nbytes / target.active_nbytes

    def compile(self, config: StepConfig, sizes: Sizes) -> StepPrograms:
        own = StepConfig(config.sampler._replace(top_logprobs=0, full_logprobs=False))
        return self.runner.compile(self.programs, self.programs.snapshot(), own, sizes)

    def with_shapes(self, shapes: Shapes) -> Proposer:
        resized = copy.copy(self)
        resized.runner = ModelRunner(self.programs.model, shapes)
        return resized

    def num_draft_tokens(self, row: Row, cost: float) -> int:
        return worthwhile(row.draft, cost + self._cost)

    def propose(self, step: SchedulerOutput, programs: StepPrograms) -> DraftTokens:
        counts = {s.row: s.num_draft_tokens for s in step.rows if s.num_draft_tokens}
        outputs = [self._catch_up(list(counts), programs)]
        for i in range(1, max(counts.values())):
            rows = (row for row, count in counts.items() if count > i)
            decoding = [ScheduledRow(row, len(row.tokens) + i - 1, 1, True, True) for row in rows]
            outputs.append(self._launch(decoding, programs))
        self.runner.forget_rows()

        proposed: dict[Row, list[int]] = {row: [] for row in counts}
        for output in outputs:
            assert output.sampled is not None
            tokens = np.asarray(output.sampled.token).tolist()
            for row, index in output.first_sample.items():
                proposed[row].append(tokens[index])
        return proposed

    def _catch_up(self, rows: list[Row], programs: StepPrograms) -> PendingOutput:
        """Feeds each row what it has missed. The last step draws every row's first draft token."""
        budget = max(programs.forward)

        def behind(row: Row) -> int:
            return len(row.tokens) - row.draft.computed

        def take(row: Row, size: int) -> ScheduledRow:
            start, reaches_last_token = row.draft.computed, size == behind(row)
            row.draft.computed += size
            return ScheduledRow(row, start, size, size <= MAX_DRAFT_TOKENS + 1, reaches_last_token)

        for replica in range(self.runner.shapes.scheduler.replicas):
            own = [row for row in rows if row.replica == replica]
            while sum(map(behind, own)) > budget:
                furthest = max(own, key=behind)
                self._launch([take(furthest, min(behind(furthest) - 1, budget))], programs)
        return self._launch([take(row, behind(row)) for row in rows], programs)

    def _launch(self, rows: Sequence[ScheduledRow], programs: StepPrograms) -> PendingOutput:
        replicas = range(self.runner.shapes.scheduler.replicas)
        by_replica = [[s for s in rows if s.row.replica == r] for r in replicas]
        step = SchedulerOutput(None, max(programs.forward), by_replica)
        return self.runner.execute_model(step, programs, {})
