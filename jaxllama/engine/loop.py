"""The engine's thread, which runs `EngineCore.step` in a loop and takes messages from callers.

It alone touches the scheduler, so no caller's Ctrl-C can leave that half changed. It launches steps
only while somebody waits for it, so a caller's own programs fall between the same steps in every
process. With several processes, process 0 decides each turn of the loop and tells the others.
"""

import asyncio
import collections
import contextlib
import functools
import queue
import threading
from collections.abc import Callable
from typing import Any, NamedTuple, TypeVar

from jaxllama.distributed import hosts
from jaxllama.engine.call import Call
from jaxllama.engine.core import EngineCore
from jaxllama.errors import ClosedError, Error
from jaxllama.hooks.tracing import ENGINE_THREAD

Result = TypeVar("Result")

_STOP_TIMEOUT_S = 60


class _Outcome(NamedTuple):
    value: Any = None
    error: Exception | None = None

    @classmethod
    def of(cls, work: Callable[[], Any]) -> "_Outcome":
        try:
            return cls(work())
        except Exception as e:
            return cls(error=e)

    def result(self) -> Any:
        if self.error:
            raise self.error
        return self.value


Reply = Callable[[_Outcome], object]


class _Command(NamedTuple):
    """Runs once, at the same turn in every process."""

    work: Callable[[], Any]
    reply: Reply


class _Wait(NamedTuple):
    """Keeps the loop stepping until `poll` gives something other than None."""

    poll: Callable[[], Any]
    reply: Reply


class _Turn(NamedTuple):
    """What process 0 has decided. Calls are numbered by age."""

    cancelled: list[int]
    paused: list[int]
    commands: int
    takes_step: bool


class EngineLoop:
    """Any thread may call its methods."""

    def __init__(self, core: EngineCore) -> None:
        self.core = core
        self._inbox: queue.SimpleQueue[_Command | _Wait | None] = queue.SimpleQueue()
        self._commands: collections.deque[_Command] = collections.deque()
        self._waits: list[_Wait] = []
        self._channel = hosts.Channel()
        self._stopping = self._stopped = False
        hosts.order_programs()
        self._thread = threading.Thread(target=self._serve, name=ENGINE_THREAD, daemon=True)
        self._thread.start()

    def submit(self, call: Call) -> None:
        self._send(_Command(functools.partial(self.core.add, call), lambda _: None))

    def cancel(self, call: Call) -> None:
        """Takes no lock, because the garbage collector may run it anywhere."""
        call.cancelled = True
        self._inbox.put(None)

    def run(self, work: Callable[[], Result]) -> Result:
        """Runs `work` between two steps."""
        replies: queue.SimpleQueue[_Outcome] = queue.SimpleQueue()
        self._send(_Command(work, replies.put))
        return replies.get().result()

    def wait(self, poll: Callable[[], Result | None]) -> Result:
        replies: queue.SimpleQueue[_Outcome] = queue.SimpleQueue()
        self._send(_Wait(poll, replies.put))
        return replies.get().result()

    async def wait_async(self, poll: Callable[[], Result | None]) -> Result:
        replies: asyncio.Queue[_Outcome] = asyncio.Queue()
        event_loop = asyncio.get_running_loop()

        def reply(outcome: _Outcome) -> None:
            with contextlib.suppress(RuntimeError):  # the event loop has been closed
                event_loop.call_soon_threadsafe(replies.put_nowait, outcome)

        self._send(_Wait(poll, reply))
        return (await replies.get()).result()

    def stop(self) -> None:
        """Frees the cache. Whoever still waits gets an error."""
        self._stopping = True
        self._inbox.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(_STOP_TIMEOUT_S)

    def _send(self, message: _Command | _Wait) -> None:
        hosts.check_not_forked()
        hosts.order_programs()
        self._inbox.put(message)
        if self._stopped:  # checked afterwards, or it could stop in between and never reply
            raise ClosedError

    def _serve(self) -> None:
        error: Exception = ClosedError()
        try:
            hosts.order_programs()
            self._take_turns()
        except Exception as e:  # such as a lost coordinator
            error = e
        self._stopped = True
        self._receive(block=False)
        self.core.reset_cache()
        self.core.calls.clear()
        for _, reply in (*self._commands, *self._waits):
            reply(_Outcome(error=error))
        self._commands.clear()
        self._waits.clear()

    def _take_turns(self) -> None:
        is_idle = True
        while self._commands or not self._stopping:
            self._receive(block=is_idle and not self._commands)
            self._answer_waits()
            is_idle = not self._take_turn()
            self.core.drop_finished_rows()
            self._answer_waits()

    def _receive(self, block: bool) -> None:
        while block or not self._inbox.empty():
            message, block = self._inbox.get(), False
            if isinstance(message, _Command):
                self._commands.append(message)
            elif message is not None:
                self._waits.append(message)

    def _answer_waits(self) -> None:
        waits, self._waits = self._waits, []
        for wait in waits:
            outcome = _Outcome.of(wait.poll)
            if outcome.value is None and outcome.error is None:
                self._waits.append(wait)
            else:
                wait.reply(outcome)

    def _take_turn(self) -> bool:
        """Says whether another turn may find work without a new message."""
        calls, leads = list(self.core.calls.values()), hosts.index() == 0
        if not (self._commands or self._waits or (leads and any(c.cancelled for c in calls))):
            return False
        turn = _Turn(*self._channel.from_first(lambda: self._decide(calls)))
        for number, call in enumerate(calls):
            call.queue.paused = number in turn.paused
        for number in turn.cancelled:
            self.core.remove(calls[number], Error("Process 0 has left this call. Leave it too."))
        for _ in range(turn.commands):
            while not self._commands:  # this process's caller has not got so far yet
                self._receive(block=True)
                self._answer_waits()
            work, reply = self._commands.popleft()
            reply(_Outcome.of(work))
        stepped = turn.takes_step and self.core.step()
        return stepped or turn.commands > 0 or not leads

    def _decide(self, calls: list[Call]) -> _Turn:
        throttled = {call for call in calls if call.is_throttled}
        if all(call in throttled or call.is_unread or call.cancelled for call in calls):
            throttled.clear()  # nobody would gain by it
        return _Turn(
            cancelled=[number for number, call in enumerate(calls) if call.cancelled],
            paused=[n for n, call in enumerate(calls) if call.is_unread or call in throttled],
            commands=len(self._commands),
            takes_step=bool(self._waits),
        )
