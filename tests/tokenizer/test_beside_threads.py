"""A slow template or a long text holds up no other thread."""

import contextvars
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from tokenizer_samples import sample

from jaxllama.chat.template import render_sandboxed
from jaxllama.utils.cancellation import Cancelled, cancel_scope

LOOPS = "{% for a in range(n) %}{% for b in range(n) %}{% endfor %}{% endfor %}done"


def test_a_slow_template_keeps_nobody_waiting_and_ends_when_its_caller_leaves():
    endless = {"n": 100_000, "padding": "x" * 4_000_000}  # which earns it 17 s
    assert render_sandboxed(LOOPS, {"n": 1}) == ("done", "done")
    with ThreadPoolExecutor(1) as thread:
        with cancel_scope():
            slow = thread.submit(contextvars.copy_context().run, render_sandboxed, LOOPS, endless)
            time.sleep(0.3)
            assert render_sandboxed(LOOPS, {"n": 1}) == ("done", "done")
            assert not slow.done()
        with pytest.raises(Cancelled):
            slow.result()
    assert render_sandboxed(LOOPS, {"n": 1}) == ("done", "done")


def test_other_threads_run_while_a_long_text_is_encoded(request):
    tokenizer, turns = sample("byte_level", request).tokenizer, 0
    with ThreadPoolExecutor(1) as thread:
        encoding = thread.submit(tokenizer.encode, "ab cd " * 100_000)
        while not encoding.done():
            time.sleep(0.001)
            turns += 1
    assert turns > 20
