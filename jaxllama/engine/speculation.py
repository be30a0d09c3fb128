"""The two sources of guesses for speculative decoding: the row itself, and a smaller model."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np

from jaxllama.engine.model_runner import Guesses, Launched, ModelRunner, Recipe, StepPrograms
from jaxllama.engine.programs import Programs
from jaxllama.engine.request import Row
from jaxllama.engine.scheduler import Plan, Segment
from jaxllama.engine.shapes import Shapes, Sizes
from jaxllama.model import Transformer
from jaxllama.sampling.speculation import MOST_GUESSES


class Guesser(Protocol):
    def compile(self, recipe: Recipe, sizes: Sizes) -> StepPrograms:
        """What `guess` will need for a call, on that call's thread."""

    def count(self, row: Row, cost: float) -> int:
        """How many guesses would pay, if checking one costs `cost` tokens' time."""

    def guess(self, plan: Plan, programs: StepPrograms) -> Guesses:
        """As many for each row as the plan has room for."""

    def allocate(self) -> None: ...

    def free(self) -> None: ...

    def close(self) -> None: ...


class Lookup:
    """Guesses that a row goes on as it did the last time that it ended this way."""

    def compile(self, recipe: Recipe, sizes: Sizes) -> StepPrograms:
        return StepPrograms({}, {})

    def count(self, row: Row, cost: float) -> int:
        guesses, matched = row.guessing.look_up(row.tokens)
        # Two tokens often come up again by chance.
        return row.guessing.worthwhile(cost, 0.4 if matched == 2 else 1) if guesses else 0

    def guess(self, plan: Plan, programs: StepPrograms) -> Guesses:
        return {
            segment.row: segment.row.guessing.look_up(segment.row.tokens)[0][: segment.guesses]
            for segment in plan.all_segments()
            if segment.guesses
        }

    def allocate(self) -> None:
        pass

    def free(self) -> None:
        pass

    def close(self) -> None:
        pass


class SmallerModel:
    """Samples with the target's noise, so the nearer its distribution, the more often they agree.

    Its cache has the same pages as the target's, and catches up only when a guess is wanted.
    """

    def __init__(self, model: Transformer, target: Transformer, shapes: Shapes) -> None:
        self.programs, self._runner = Programs(model), ModelRunner(model, shapes)
        self._cost = model.nbytes / target.nbytes

    def compile(self, recipe: Recipe, sizes: Sizes) -> StepPrograms:
        own = Recipe(recipe.rules._replace(top_logprobs=0, full_logprobs=False))
        return self._runner.compile(self.programs, self.programs.snapshot(), own, sizes)

    def count(self, row: Row, cost: float) -> int:
        return row.guessing.worthwhile(cost + self._cost)

    def guess(self, plan: Plan, programs: StepPrograms) -> Guesses:
        counts = {
            segment.row: segment.guesses for segment in plan.all_segments() if segment.guesses
        }
        steps = [self._catch_up(list(counts), programs)]
        for i in range(1, max(counts.values())):
            rows = (row for row, count in counts.items() if count > i)
            segments = [Segment(row, len(row.tokens) + i - 1, 1, True, True) for row in rows]
            steps.append(self._launch(segments, programs))
        self._runner.forget_rows()

        guesses: dict[Row, list[int]] = {row: [] for row in counts}
        for launched in steps:
            assert launched.sampled is not None
            tokens = np.asarray(launched.sampled.token).tolist()
            for row, index in launched.first_sample.items():
                guesses[row].append(tokens[index])
        return guesses

    def _catch_up(self, rows: list[Row], programs: StepPrograms) -> Launched:
        """Feeds each row what it has missed. The last step draws every row's first guess."""
        budget = max(programs.forward)

        def behind(row: Row) -> int:
            return len(row.tokens) - row.guessing.computed

        def take(row: Row, size: int) -> Segment:
            start, ends_row = row.guessing.computed, size == behind(row)
            row.guessing.computed += size
            return Segment(row, start, size, size <= MOST_GUESSES + 1, ends_row)

        for replica in range(self._runner.shapes.capacity.replicas):
            own = [row for row in rows if row.replica == replica]
            while sum(map(behind, own)) > budget:
                furthest = max(own, key=behind)
                self._launch([take(furthest, min(behind(furthest) - 1, budget))], programs)
        return self._launch([take(row, behind(row)) for row in rows], programs)

    def _launch(self, segments: Sequence[Segment], programs: StepPrograms) -> Launched:
        replicas = range(self._runner.shapes.capacity.replicas)
        by_replica = [[s for s in segments if s.row.replica == r] for r in replicas]
        return self._runner.launch(Plan(None, max(programs.forward), by_replica), programs, {})

    def allocate(self) -> None:
        self._runner.allocate()

    def free(self) -> None:
        self._runner.free()

    def close(self) -> None:
        self.programs.close()
