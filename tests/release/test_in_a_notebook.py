"""What a notebook relies on: safe HTML, and memory that comes back."""

import gc
import math
import re
import shutil
import weakref
import xml.etree.ElementTree as ET

import jax
import pytest
from support import TINY, load

from jaxllama.utils import display

HOSTILE = "<img src=x onerror='a'> & \"b\""


def tokens_of(shown):
    """Parsing as XML fails on anything left unescaped."""
    return ET.fromstring(shown._repr_html_()).findall(".//span[@title]")


@pytest.fixture(scope="module")
def llm(tmp_path_factory):
    return load(shutil.copytree(TINY, tmp_path_factory.mktemp("models") / HOSTILE))


def forcing(llm, text):
    ids = jax.numpy.array(llm.tokenizer.encode(text))
    return lambda logits, tokens, length: logits.at[ids[length]].add(1e4)


def test_a_completion_shows_its_text_escaped_and_each_tokens_probability(llm):
    done = llm.generate(
        [1], logits_processor=forcing(llm, f"{HOSTILE}; the end"), stop="; the", max_gen_len=60
    )
    spans = tokens_of(done)
    assert "".join(span.text for span in spans) == done.text == HOSTILE
    shown = [float(span.get("title").removeprefix("p = ")) for span in spans]
    assert shown[-1] == pytest.approx(math.exp(done.logprobs[len(done.tokens) - 3]), rel=0.01)


def test_a_less_likely_token_has_a_stronger_tint():
    html = display.shaded((("a", 0.0), ("b", math.log(0.5)), ("c", -math.inf)))
    assert re.findall(r"([\d.]+)\)", html) == ["0.00", "0.30", "0.60"]


def test_drafts_show_each_text(llm):
    drafts = llm.superpose("the", max_gen_len=4, temperature=1)
    rows = ET.fromstring(drafts._repr_html_()).findall("tr")
    for row, draft in zip(rows, drafts.alive + drafts.finished, strict=True):
        assert float(row[0].text) == pytest.approx(draft.score, abs=0.01)
        assert "".join(row[1].itertext()) == re.sub(r"[\x00-\x08\x0b-\x1f]", "\ufffd", draft.text)


def test_a_model_shows_its_source_escaped(llm):
    assert HOSTILE in "".join(ET.fromstring(llm._repr_html_()).itertext())


@pytest.mark.parametrize("how", ["close", "drop"])
def test_memory_comes_back_without_the_garbage_collector(how):
    gc.disable()
    try:
        llm = load(draft=TINY)
        llm.generate([1, 5, 6], max_gen_len=3)
        next(llm.stream([1, 5], max_gen_len=9))
        arrays = [weakref.ref(x) for x in jax.tree.leaves((llm.model, llm._engine.runner.kv_cache))]
        if how == "close":
            llm.close()
            assert "closed" in llm._repr_html_()
        else:
            del llm
        assert all(array() is None or array().is_deleted() for array in arrays)
    finally:
        gc.enable()


@pytest.mark.slow
@pytest.mark.parametrize("draft", [None, TINY])
def test_a_model_that_its_own_hooks_refer_to_is_freed(draft):
    def experiment():
        llm = load(draft=draft)
        llm.generate(
            [1, 5],
            max_gen_len=6,
            hooks={"blocks.0": lambda x: x + llm.model.embed.weight[3]},
            logits_processor=lambda logits, *_: logits + llm.config.dim,
        )
        llm.logits([1])  # by when the engine has heard that the call is over
        return weakref.ref(llm)

    model = experiment()
    jax.clear_caches()
    gc.collect()
    assert model() is None
