"""Work that runs programs of its own, such as scoring. Each takes one turn between two steps."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import jax

from jaxllama.engine.core import CacheLost
from jaxllama.engine.loop import Loop
from jaxllama.engine.programs import Computation, Programs
from jaxllama.engine.request import Lease
from jaxllama.errors import ClosedError
from jaxllama.hooks.traced_hooks import Bound
from jaxllama.utils.cancellation import check_cancelled

Function = Callable[..., tuple[Any, Any]]  # as a `Computation` has


class Turns:
    """One call's way to the devices, with the weights as they were when it was made."""

    def __init__(self, programs: Programs, loop: Loop) -> None:
        self.programs, self.loop = programs, loop
        self.snapshot = programs.snapshot()
        self.model = self.snapshot.model
        self.capacity = loop.core.scheduler.capacity

    def run(self, function: Function, *inputs: Any, **keywords: Any) -> Any:
        """The outputs of a function that has no state."""
        return self.run_with_state(function, None, *inputs, **keywords)[1]

    def run_with_state(
        self,
        function: Function,
        state: Any,
        *inputs: Any,
        hooks: Bound | None = None,
        **static: Hashable,
    ) -> tuple[Any, Any]:
        return self.compute(Computation(function, state, inputs, static, hooks=hooks))

    def compute(self, computation: Computation) -> tuple[Any, Any]:
        """Runs it on its own state and inputs."""
        check_cancelled()
        (program,) = self.programs.compile(self.snapshot, [computation])
        state, inputs = computation.state, computation.inputs
        return self.loop.run(lambda: jax.block_until_ready(program(state, *inputs)))

    @contextlib.contextmanager
    def borrow(self, pages: int) -> Iterator["Borrowed"]:
        """Waits for this many of the cache's pages in each replica.

        If another call's step fails and loses the cache, the block ends early and silently. So its
        owner must go on until its work is done.
        """
        lease, scheduler = Lease(pages), self.loop.core.scheduler
        try:
            if not self.loop.run(lambda: scheduler.request_lease(lease)):
                self.loop.wait(lambda: lease.pages or lease.ended or None)
            with contextlib.suppress(CacheLost):
                yield Borrowed(self, lease)
        finally:
            with contextlib.suppress(ClosedError):
                self.loop.run(functools.partial(scheduler.end_lease, lease))


class Borrowed:
    def __init__(self, turns: Turns, lease: Lease) -> None:
        assert lease.pages is not None
        self.pages = lease.pages  # for each replica
        self.is_contested = False  # whether others were waiting for pages at its last turn
        self._turns, self._lease = turns, lease

    def run(
        self, function: Function, *inputs: Any, hooks: Bound | None = None, **static: Hashable
    ) -> Any:
        """The outputs of a function whose state is the pool."""
        check_cancelled()
        turns, batcher = self._turns, self._turns.loop.core
        computation = Computation(function, batcher.runner.pool_shape, inputs, static, hooks=hooks)
        (program,) = turns.programs.compile(turns.snapshot, [computation])

        def work() -> tuple[Any, bool]:
            outputs = batcher.run_on_pool(self._lease, program, *inputs)
            return outputs, batcher.scheduler.is_contested

        outputs, self.is_contested = turns.loop.run(work)
        return outputs
