"""Takes every call's rows through steps: plans one, launches it, and reads the one before.

So the device never waits for the host. A row that turns out to have ended has only written to its
own pages. Only a step that checks guesses is read at once. A step with constrained rows is launched
in two halves: their masks are made from the last step's tokens while its layers run.
"""

import contextlib
from collections.abc import Iterator
from typing import Any, NoReturn

import jax
import numpy as np

from jaxllama.engine.call import Call
from jaxllama.engine.model_runner import Guesses, Launched, ModelRunner, StepPrograms
from jaxllama.engine.programs import Program
from jaxllama.engine.request import Lease, Queue, Row
from jaxllama.engine.scheduler import Plan, Scheduler, Segment
from jaxllama.engine.speculation import Guesser
from jaxllama.frontend.output_processor import Samples


class CacheLost(Exception):
    """A step failed, and took the donated pool with it."""


class EngineCore:
    """Only the loop's thread may use it."""

    def __init__(
        self, runner: ModelRunner, guesser: Guesser | None, extra_token_cost: float
    ) -> None:
        self.runner, self.guesser = runner, guesser
        self.scheduler = Scheduler(runner.shapes.capacity)
        self.calls: dict[Queue, Call] = {}  # oldest first
        self._extra_token_cost = extra_token_cost
        self._in_flight: Launched | None = None

    def add(self, call: Call) -> None:
        self.calls[call.queue] = call
        self.scheduler.add(call.queue)

    def remove(self, call: Call, error: Exception | None = None) -> None:
        call.error = error
        del self.calls[call.queue]
        self.scheduler.remove(call.queue)

    def step(self) -> bool:
        """Says whether there was anything to do."""
        was_busy = self._in_flight is not None
        try:
            if self.guesser and any(map(self._guess_count, self.scheduler.running)):
                self._read_in_flight()  # guesses follow a row's last token
            plan = self.scheduler.plan(self._guess_count if self.guesser else None)
            launched = self._launch(plan) if plan else None
            self._read_in_flight()
            if launched and launched.plan.awaits_masks:
                launched = self._sample_with_masks(launched)
            self._in_flight = launched
            if launched and launched.guesses:
                self._read_in_flight()
        except CacheLost:
            return True
        return was_busy or plan is not None

    def run_on_pool(self, lease: Lease, program: Program, *inputs: Any) -> Any:
        """The outputs of a program that uses the lease's pages, once they are ready."""
        self._read_in_flight()  # lest its failure be taken for this program's
        if lease.ended:
            raise CacheLost
        try:
            self.runner.allocate()
            self.runner.pool, outputs = program(self.runner.pool, *inputs)
            return jax.block_until_ready(outputs)
        except Exception:
            self.forget_cache()
            raise

    def let_go_of_ended_rows(self) -> None:
        """Their hooks may refer to the model, which this thread would then keep alive."""
        if self.calls:
            return
        if self._in_flight:  # which is still read, in case it fails
            self._in_flight = Launched(Plan(None, 0, []), self._in_flight.receipt)
        self.runner.forget_rows()

    def forget_cache(self) -> None:
        self._in_flight = None
        self.scheduler.forget_cache()
        self.runner.free()
        if self.guesser:
            self.guesser.free()

    def _guess_count(self, row: Row) -> int:
        if self.guesser is None or row.queue.paused or row.length == len(row.request.prompt):
            return 0
        # In a batch, a plain step already makes many tokens, so a guess has more to repay.
        capacity, extra = self.scheduler.capacity, self._extra_token_cost
        rows = min(len(self.scheduler.running), capacity.rows) / capacity.replicas
        return self.guesser.count(row, extra * rows / (1 + extra * max(rows - 1, 0)))

    def _launch(self, plan: Plan) -> Launched:
        alike = [call.programs for queue, call in self.calls.items() if queue.key == plan.key]
        guesses: Guesses = {}
        try:
            self.runner.allocate()
            if self.guesser:
                self.guesser.allocate()
                if any(segment.guesses for segment in plan.all_segments()):
                    programs = StepPrograms.union([each.guesser for each in alike])
                    guesses = self.guesser.guess(plan, programs)
            programs = StepPrograms.union([each.model for each in alike])
            launched = self.runner.launch(plan, programs, guesses)
        except Exception as e:
            self._read_in_flight()  # whose own failure may be the cause
            self._fail(plan, e)
        for segment in plan.all_segments():
            if call := self.calls.get(segment.row.queue):
                with self._failing_alone(call):
                    call.begin(segment.row)
        return launched

    @contextlib.contextmanager
    def _failing_alone(self, call: Call) -> Iterator[None]:
        """For work on the host, whose failure leaves the cache and the other calls as they were."""
        try:
            with call.charged():
                yield
        except Exception as e:
            self.remove(call, e)

    def _sample_with_masks(self, launched: Launched) -> Launched:
        def fill(row: Row, masks: np.ndarray) -> None:
            call = self.calls.get(row.queue)
            if call and call.is_open(row):
                with self._failing_alone(call):
                    call.fill_masks(row, launched.guesses.get(row, ()), masks)

        try:
            return self.runner.sample(launched, fill)
        except Exception as e:
            self._fail(launched.plan, e)

    def _read_in_flight(self) -> None:
        launched, self._in_flight = self._in_flight, None
        if launched is None:
            return
        try:
            if launched.sampled is None:
                jax.block_until_ready(launched.receipt)
                return
            samples = Samples(launched.sampled, launched.captured, len(launched.plan.segments))
        except Exception as e:
            self._fail(launched.plan, e)
        for segment in launched.plan.all_segments():
            call = self.calls.get(segment.row.queue)
            if segment.ends_row and call and call.is_open(segment.row):
                self._deliver(call, segment, launched, samples)
        for call in self.calls.values():
            call.count_step()

    def _deliver(self, call: Call, segment: Segment, launched: Launched, samples: Samples) -> None:
        """Each position was sampled with the noise that plain decoding would use there, and a guess
        stands only if it is that sample. So the tokens do not depend on what was guessed."""
        row, first = segment.row, launched.first_sample[segment.row]
        guesses, right = launched.guesses.get(row, ()), 0
        while right < len(guesses) and guesses[right] == samples.tokens[first + right]:
            right += 1
        if segment.decoding:
            row.guessing.record(len(guesses), right)
        end = first + 1 + right + segment.extra_steps
        self.scheduler.accept(segment, samples.tokens[first:end])
        try:
            with call.charged():
                call.accept(row, samples, range(first, end))
        except Exception as e:
            self.remove(call, e)
            return
        if not call.is_open(row):
            self.scheduler.finish(row)
        if not call.unfinished:
            self.remove(call)

    def _fail(self, plan: Plan, error: Exception) -> NoReturn:
        """Ends the calls that were in the step. The others' rows are computed again."""
        for queue in {segment.row.queue for segment in plan.all_segments()} & self.calls.keys():
            self.remove(self.calls[queue], error)
        self.forget_cache()
        raise CacheLost from error
