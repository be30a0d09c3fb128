"""The responses that are kept for `previous_response_id`, within a bound on memory and on age."""

import collections
import threading
import time
from typing import NamedTuple

_ENTRY_BYTES = 600  # for an entry's key, tuple and place in the table


class Stored(NamedTuple):
    """Each holds all of its conversation, so dropping one takes nothing from those that follow."""

    history: bytes  # the messages before the response, in JSON
    response: bytes
    expires: float

    @property
    def n_bytes(self) -> int:
        return len(self.history) + len(self.response) + _ENTRY_BYTES


class ResponseStore:
    """Any thread may use it. A response is found only by its id and its owner together."""

    def __init__(self, max_bytes: int, timeout_s: float) -> None:
        self._max_bytes, self._timeout_s, self._n_bytes = max_bytes, timeout_s, 0
        self._entries: collections.OrderedDict[tuple[str, str], Stored] = collections.OrderedDict()
        self._lock = threading.Lock()

    @property
    def n_bytes(self) -> int:
        with self._lock:
            self._trim()
            return self._n_bytes

    def put(self, owner: str, response_id: str, history: bytes, response: bytes) -> bool:
        """False for one that could not be kept even alone."""
        with self._lock:
            entry = Stored(history, response, time.monotonic() + self._timeout_s)
            if entry.n_bytes > self._max_bytes or not self._timeout_s:
                return False
            self._entries[owner, response_id] = entry
            self._n_bytes += entry.n_bytes
            self._trim()
            return True

    def get(self, owner: str, response_id: str) -> Stored | None:
        with self._lock:
            self._trim()
            return self._entries.get((owner, response_id))

    def pop(self, owner: str, response_id: str) -> Stored | None:
        with self._lock:
            self._trim()
            if entry := self._entries.pop((owner, response_id), None):
                self._n_bytes -= entry.n_bytes
            return entry

    def _trim(self) -> None:
        while oldest := next(iter(self._entries.values()), None):
            if self._n_bytes <= self._max_bytes and oldest.expires > time.monotonic():
                return
            self._entries.popitem(last=False)
            self._n_bytes -= oldest.n_bytes
