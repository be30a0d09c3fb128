"""Compiles only those of the engine's programs that a test launches, and each once in a process.

A call prepares a program for every size of step that it could need, and launches about half of
them. Hundreds of tests also load the same few models. That compiling would be most of their time.
The programs themselves are the ones that users get.

A test that replaces code inside a program, or looks at how one is compiled, has the mark
`compiles_at_once`.
"""

import threading

import jax

from jaxllama.engine.programs import ProgramCache
from jaxllama.hooks.tracing import TracedFunction

REQUESTED_EVENT = "/tests/program_requested"

_lower = ProgramCache._lower
_compiled = {}
_lock = threading.Lock()  # the engines of two models may want the same program

# The thread that is now compiling a program which was requested earlier, if any.
late_thread = None


class Deferred:
    """Stands in for a program, lowered or compiled. It keeps only shapes, so weights can go."""

    def __init__(self, computation, model):
        shapes = jax.tree.map(
            lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=x.sharding), model
        )
        self._request, self._program = (computation, shapes), None

    def compile(self):
        return self

    def __call__(self, *arguments):
        return self._ready()(*arguments)

    def memory_analysis(self):
        return self._ready().memory_analysis()

    def _ready(self):
        if self._program is None:
            self._program, self._request = _shared(*self._request), None
        return self._program


def _shared(computation, model):
    global late_thread
    function, state, inputs, static, head_only, _, loras = computation
    arrays, tree = jax.tree.flatten((model, state, inputs))
    settings = function, head_only, loras, *static.items(), jax.config.jax_enable_x64
    key = *settings, tree, *((x.shape, x.dtype) for x in arrays)
    with _lock:
        late_thread = threading.current_thread()
        try:
            if key not in _compiled:
                _compiled[key] = computation.lower(model).compile()
            return _compiled[key]
        finally:
            late_thread = None


def _request(cache, snapshot, computation):
    # A user's function must be traced when the call is made, and may refer to anything.
    has_processor = any(isinstance(x, TracedFunction) for x in jax.tree.leaves(computation.static))
    if computation.hooks or has_processor:
        return _lower(cache, snapshot, computation)
    jax.monitoring.record_event_duration_secs(REQUESTED_EVENT, 0)
    return Deferred(computation, snapshot.repeated)


def switch(on):
    ProgramCache._lower = _request if on else _lower
