"""No call holds up another: not by its rows, its prompt, its stop strings or its masks."""

import asyncio
import random
import threading
import time

import pytest
from support import load, random_ids
from test_scheduler import LONGEST, Simulation, alone

from jaxllama.frontend.forward import PackedCall
from jaxllama.frontend.input_processor import InputProcessor
from jaxllama.structured.matcher import Matcher
from jaxllama.tokenizer import detokenizer
from jaxllama.utils.cancellation import Cancelled, cancel_scope

ENDLESS = [[i] for i in range(4, 400) if 3 not in alone(b"\0", [i], LONGEST)]


def test_a_call_that_fills_the_batch_gives_places_to_others():
    simulation = Simulation(rows=6, pages=400)
    crowd = simulation.arrive(0, [(ENDLESS[0], 39)] * 50)
    simulation.step()
    several, one = (simulation.arrive(0, [(ENDLESS[1], 4)] * count) for count in (9, 1))
    for _ in range(4):
        simulation.step()
        queues = [segment.row.queue for segment, _ in simulation.in_flight]
        assert [queues.count(queue) for queue in (crowd, several, one)] == [3, 2, 1]
    while simulation.unfinished:
        simulation.step()
    assert all(simulation.computed[row] < len(row.tokens) for row in simulation.finished)


def test_a_short_prompt_overtakes_a_long_one_and_a_like_one_shares_its_pages():
    simulation = Simulation(pages=400)
    simulation.arrive(0, [([1] * 39, 1)])
    (like,) = simulation.arrive(0, [([1] * 39, 1)]).waiting
    while simulation.unfinished:
        simulation.step()
    assert like.cached_tokens == 38
    simulation.arrive(0, [([2] * 39, 1)])
    simulation.step()
    (short,) = simulation.arrive(0, [([0] * 3, 1)]).waiting
    simulation.step()
    assert [segment.row for segment, _ in simulation.in_flight] == [short]


class Watched(str):
    """Counts each time that a stop string is looked at."""

    looks = 0

    def __getitem__(self, key):
        Watched.looks += 1
        return str(self)[key]

    def __len__(self):
        Watched.looks += 1
        return super().__len__()

    def startswith(self, text):
        Watched.looks += 1
        return super().startswith(text)


def test_a_token_looks_at_few_of_many_stop_strings_and_rows_share_that_work():
    many, pieces = tuple(f"{i:05}" for i in range(20_000)), ["a 12", "3 ", "199", "9", "9!"]
    for automaton in detokenizer.StopFilter(many, {"<s>": 1})._automata:
        automaton._stops = list(map(Watched, automaton._stops))
    looks = []
    for _ in range(2):
        stop_filter, Watched.looks = detokenizer.StopFilter(many, {"<s>": 1}), 0
        assert [stop_filter.push(9, piece) for piece in pieces] == ["a ", "123 ", "", "", ""]
        assert stop_filter.stopped
        looks.append(Watched.looks)
    assert looks[1] < looks[0] < 1000


def test_stop_strings_that_overlap_give_what_a_plain_search_does():
    rng = random.Random(0)

    def word(most):
        return "".join(rng.choices("ab", k=rng.randrange(1, most)))

    for _ in range(300):
        given = tuple(word(9) + word(3) + word(3) for _ in range(3))
        stop_filter, text, got = detokenizer.StopFilter(given, {}), "", ""
        while not stop_filter.stopped:
            text += (piece := word(4))
            got += stop_filter.push(9, piece)
            found = [(text.find(s) + len(s), text.find(s)) for s in given if s in text]
            held = (i for i in range(len(text) + 1) if any(s.startswith(text[i:]) for s in given))
            assert (got, stop_filter.stopped) == (
                text[: min(found)[1] if found else next(held)],
                bool(found),
            )


def test_a_call_with_slow_masks_sits_out_anothers_steps(monkeypatch):
    llm, fill, slow_masks = load(), Matcher.fill_bitmask, []
    options = {"prompt": random_ids(9), "regex": "a{200}", "max_gen_len": 200}
    llm.generate([options, random_ids(9)], max_gen_len=2)

    def slowly(matcher, mask):
        if is_slow.is_set():
            slow_masks.append(began := time.thread_time())
            while time.thread_time() < began + 0.1:
                pass
        fill(matcher, mask)

    is_slow, chunks = threading.Event(), llm.stream(options)
    monkeypatch.setattr(Matcher, "fill_bitmask", slowly)
    first = next(chunks)
    is_slow.set()
    llm.generate(random_ids(9), max_gen_len=40, ignore_eos=True)
    is_slow.clear()
    assert 1 <= len(slow_masks) < 10  # it would take part in 16 steps before it counted as unread
    assert first.text + "".join(chunk.text for chunk in chunks) == "a" * 200


def test_scoring_ends_at_its_next_step_when_its_caller_has_left(monkeypatch):
    llm, run, passes, left = (
        load(max_seq_len=1024),
        PackedCall.process_outputs,
        [],
        threading.Event(),
    )

    def counted(*args, **keywords):
        passes.append(run(*args, **keywords))
        left.wait()
        return passes[-1]

    async def leave():
        with cancel_scope():
            work = asyncio.create_task(asyncio.to_thread(llm.score, rows))
            while not passes and not work.done():
                await asyncio.sleep(0.01)
        left.set()
        await work

    rows = [random_ids(1000)]
    monkeypatch.setattr(PackedCall, "process_outputs", counted)
    with pytest.raises(Cancelled):
        asyncio.run(leave())
    assert len(passes) == 1
    assert len(llm.score(rows)) == 1


def test_the_samples_of_a_prompt_encode_it_once(monkeypatch):
    llm, encode, encoded = load(), InputProcessor.encode, []
    apart = llm.generate([{"prompt": "Hi"} for _ in range(3)], seed=1, max_gen_len=4)
    monkeypatch.setattr(InputProcessor, "encode", lambda *a: encoded.append(a) or encode(*a))
    together = llm.generate([{"prompt": "Hi"}] * 3, seed=1, max_gen_len=4)
    assert [(d.tokens, d.seed) for d in together] == [(d.tokens, d.seed) for d in apart]
    assert len(encoded) == 1
    assert [d.seed for d in llm.generate([{"prompt": "Hi", "seed": 5}] * 2, max_gen_len=1)] == [
        5,
        5,
    ]
