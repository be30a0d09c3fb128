"""One call's rows and results, as the engine's loop keeps them."""

import contextlib
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxllama.engine.model_runner import StepPrograms
from jaxllama.engine.request import Queue, Row
from jaxllama.frontend.input_processor import InputProcessor
from jaxllama.frontend.output_processor import OutputProcessor, Samples
from jaxllama.frontend.outputs import Chunk

# A stream whose reader has fallen this far behind gives up its place in the batch.
_MOST_UNREAD_STEPS = 16
# Every row of a step waits for each call's work on the host, such as a grammar's masks. A call that
# takes longer than this in one step then leaves the steps to others, for a multiple of the excess.
_FREE_HOST_S = 0.02
_REST_FACTOR = 9


class CallPrograms(NamedTuple):
    model: StepPrograms
    guesser: StepPrograms


class Call:
    """Its caller's thread makes it, and after that only sets `cancelled`."""

    def __init__(
        self, queue: Queue, programs: CallPrograms, reader: InputProcessor, streaming: bool
    ) -> None:
        self.queue, self.programs = queue, programs
        self.cancelled = False
        self.error: Exception | None = None
        self.unfinished = len(queue.waiting)
        self._reader, self._streaming = reader, streaming
        self._transcripts: dict[Row, OutputProcessor] = {}
        self._unread: list[Chunk] = []
        self._unread_steps = 0
        self._began = time.perf_counter()
        self._host_s = self._rests_until = 0.0

    @property
    def is_neglected(self) -> bool:
        return self._unread_steps >= _MOST_UNREAD_STEPS

    @property
    def is_resting(self) -> bool:
        return time.perf_counter() < self._rests_until

    @contextlib.contextmanager
    def charged(self) -> Iterator[None]:
        """Counts processor time, so that a call is not blamed for a busy machine."""
        before = time.thread_time()
        yield
        self._host_s += time.thread_time() - before

    def begin(self, row: Row) -> None:
        """Reads the prompt's text, which is best done while the device works on its tokens."""
        if row not in self._transcripts:
            compile_s = sum(programs.compile_s for programs in self.programs)
            transcript = OutputProcessor(row.request, self._reader, compile_s, row.guessing)
            transcript.cached_tokens = row.cached_tokens
            self._transcripts[row] = transcript

    def count_step(self) -> None:
        self._unread_steps += bool(self._unread)
        if (excess := self._host_s - _FREE_HOST_S) > 0:
            self._rests_until = time.perf_counter() + _REST_FACTOR * excess
        self._host_s = 0.0

    def is_open(self, row: Row) -> bool:
        return row in self._transcripts

    def fill_masks(self, row: Row, guesses: Sequence[int], masks: np.ndarray) -> None:
        """For the token after a constrained row's last, and after each of its guesses."""
        matcher = self._transcripts[row].matcher
        assert matcher is not None
        matcher.fill_draft_bitmasks(masks, guesses)

    def accept(self, row: Row, samples: Samples, indices: range) -> None:
        transcript = self._transcripts[row]
        transcript.extend(samples, indices, time.perf_counter() - self._began)
        if self._streaming or transcript.finish_reason:
            self._unread.append(transcript.next_chunk())
        if transcript.finish_reason:
            del self._transcripts[row]
            self.unfinished -= 1

    def take_chunks(self) -> list[Chunk] | None:
        """What has come since the last time, or None if its reader must wait."""
        if self._unread or self.cancelled:
            chunks, self._unread, self._unread_steps = self._unread, [], 0
            return chunks
        if self.error:
            raise self.error
        return None
