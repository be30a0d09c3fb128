"""Where text meets tokens: stop strings, continuations and training replies."""

import itertools
import re
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import SMOL, TINY

import jaxllama
from jaxllama.errors import PromptError, SettingError
from jaxllama.frontend.input_processor import InputProcessor
from jaxllama.loading import prepare
from jaxllama.sampling.options import Options
from jaxllama.tokenizer.detokenizer import StopFilter
from jaxllama.training.examples import encode_all, numbered

HI = [{"role": "user", "content": "Hi"}]
TURNS = (
    "{% for m in messages %}<s>{{ m.role }}\n{{ CONTENT }}</s>{% endfor %}<s>{{ 'assistant\\n' }}"
)


def reader_of(source=TINY):
    return prepare(source, mesh="tensor=1").input_processor


def with_template(folder, content="m.content", template=TURNS):
    shutil.copyfile(TINY / "tokenizer.model", folder / "tokenizer.model")
    (folder / "chat_template.jinja").write_text(template.replace("CONTENT", content))
    (folder / "tokenizer_config.json").write_text('{"legacy": false}')
    return InputProcessor(reader_of().config, jaxllama.load_tokenizer(folder), 256)


def exchanges(*replies, **last):
    turns = [turn for text in replies for turn in (*HI, {"role": "assistant", "content": text})]
    return [*turns[:-1], turns[-1] | last]


def taught(reader, messages):
    """The ids of each reply that the loss covers."""
    (example,) = encode_all(reader, numbered([{"messages": messages}], "Example"), 100_000)
    pairs = zip(example.loss_mask, example.ids.tolist(), strict=True)
    runs = itertools.groupby(pairs, lambda pair: pair[0])
    return [[token for _, token in run] for is_taught, run in runs if is_taught]


_symbols = st.lists(st.sampled_from(["a", "b", "<", "<s>"]), min_size=1, max_size=3)


@given(st.lists(st.sampled_from(["a", "b", "ab", "<", "<s>"]), max_size=8), st.lists(_symbols))
def test_a_stop_matches_the_text_or_whole_special_tokens(pieces, stops):
    def shown(symbols):
        return "".join(symbol for symbol in symbols if symbol != "<s>")

    written = [s for piece in pieces for s in ([piece] if piece == "<s>" else piece)]
    matches = [
        (len(shown(written[:end])), len(shown(written[:start])), end)
        for start, end in itertools.combinations(range(len(written) + 1), 2)
        for stop in stops
        if written[start:end] == stop or shown(written[start:end]) == "".join(stop)
    ]
    ends = list(itertools.accumulate(1 if piece == "<s>" else len(piece) for piece in pieces))
    first = next((end for end in ends if any(match[2] <= end for match in matches)), None)
    kept = min(match for match in matches if match[2] <= first)[1] if matches else None

    stop_filter, got = StopFilter(tuple(map("".join, stops)), {"<s>": 1}), ""
    for piece, end in zip(pieces, ends, strict=True):
        token, text = (1, "") if piece == "<s>" else (9, piece)
        got += stop_filter.push(token, text, last=end == len(written))
        assert stop_filter.stopped == (end == first)
        if stop_filter.stopped:
            break
    assert got == shown(written)[:kept]


@pytest.mark.parametrize("has_template", [False, True])
def test_a_reply_is_scored_as_it_is_trained(has_template, tmp_path):
    reader = with_template(tmp_path) if has_template else reader_of()
    ids, first = reader.join({"messages": HI}, "the end")
    (trained,) = taught(reader, exchanges("the end"))
    assert ids[:first] == reader.encode({"messages": HI})
    assert ids[first:] == trained[: len(ids) - first]
    # Llama 2's format puts a space before a reply, and this template does not.
    assert (ids[first] == reader.encode("the")[1]) != has_template
    assert reader.join({"messages": HI}, "") == (ids[:first], first)


def test_a_token_that_straddles_the_prompts_end_belongs_to_the_reply(tmp_path):
    reader = with_template(tmp_path, template=TURNS.replace("\n", " ").replace("\\n", " "))
    ids, first = reader.join({"messages": HI}, "the")
    assert ids[first:] == reader.encode("the")[1:] == taught(reader, exchanges("the"))[0][:-1]


def test_a_prompt_may_let_its_messages_spell_tokens(tmp_path):
    reader, prompt = with_template(tmp_path), {"messages": [{"role": "user", "content": "</s>"}]}
    trusting, allowed = Options(special_in_messages=True), {"special_in_messages": True}
    assert reader.request(prompt, Options(), 0, 0).prompt.count(2) == 1
    assert reader.request(prompt, trusting, 0, 0).prompt.count(2) == 2
    assert reader.request(prompt | allowed, Options(), 0, 0).prompt.count(2) == 2
    assert [reader.join(p, "a")[0].count(2) for p in (prompt, prompt | allowed)] == [1, 2]


@pytest.mark.parametrize("numbers_its_turns", [False, True])
def test_each_reply_is_found_and_one_of_weight_0_has_no_loss(numbers_its_turns, tmp_path):
    numbering = "{% if m.role == 'user' %}{{ loop.index }}{% endif %}" * numbers_its_turns
    reader = with_template(tmp_path, template=TURNS.replace("<s>", numbering + "<s>", 1))
    turns = exchanges("Hi", "two", *["Hi", "four"] * 5, "last", weight=0)
    turns[0]["masked"], turns[1]["train"] = True, True
    turns[1]["weight"], turns[3]["weight"] = 1, 0
    replies = taught(reader, turns)
    assert [reader.tokenizer.decode(reply) for reply in replies] == ["Hi", *["Hi", "four"] * 5]
    assert [reply[-1] for reply in replies] == [2] * 11


@pytest.mark.parametrize(
    ("last", "message"),
    [
        ({"weight": 0}, "Every reply has weight 0"),
        ({"weight": 0.5}, r"messages\[1\] has the weight 0.5"),
        ({"weight": "0"}, "has the weight '0'"),
        ({"train": False}, "has 'train'"),
        ({"masked": True}, "has 'masked'"),
        ({"Weight": 0}, "has 'Weight'"),
        ({"step_loss_mask": 0}, "has 'step_loss_mask'"),
        ({"function_call": {"name": "f"}}, "has 'function_call'"),
    ],
)
def test_a_weight_that_cannot_be_honoured_is_refused(last, message):
    with pytest.raises(PromptError, match=message):
        taught(reader_of(), exchanges("a", **last))


@pytest.mark.parametrize(
    "reply", [{"content": "<think>why</think> the end"}, {"reasoning_content": "why"}]
)
def test_a_template_that_drops_part_of_a_reply_still_teaches_it(reply, tmp_path, recwarn):
    reader = with_template(tmp_path, "m.content.split('</think>')[-1] | trim")
    [answer] = taught(reader, exchanges(" the end\n"))
    assert reader.tokenizer.decode(answer).strip() == "the end"
    given = numbered([{"messages": exchanges("the end", **reply) * 2}], "Example")
    last, earlier = (row.ids[row.loss_mask].tolist() for row in encode_all(reader, given, None))
    assert earlier == last
    assert re.fullmatch(r"<think>\s*why\s*</think>\s*the end", reader.tokenizer.decode(last))
    assert not recwarn


@pytest.mark.slow
@pytest.mark.parametrize("has_template", [False, True])
def test_ten_times_the_exchanges_take_ten_times_the_work(has_template, tmp_path, monkeypatch):
    reader = with_template(tmp_path) if has_template else reader_of()
    vocabulary, work = reader.tokenizer.vocabulary, []
    encode = vocabulary.encode

    def counted(text, literals):
        work[-1] += len(text)
        return encode(text, literals)

    monkeypatch.setattr(vocabulary, "encode", counted)
    for count in (20, 200):
        work.append(0)
        assert len(taught(reader, exchanges(*["the end"] * count))) == count
    assert work[1] < 12 * work[0]


@pytest.mark.parametrize(
    ("name", "fix"),
    [
        ("max_tokens", "Did you mean max_gen_len"),
        ("max_new_tokens", "Did you mean max_gen_len"),
        ("num_beams", "Use max_gen_len, max_length"),
        ("temprature", "Did you mean temperature"),
    ],
)
def test_other_libraries_names_lead_to_ours(name, fix):
    with pytest.raises(SettingError, match=fix):
        Options().updated({name: 1})


def test_prompts_past_a_limit_are_refused_before_they_are_tokenized(monkeypatch):
    reader, deep, long = reader_of(), [], "the end " * 1_250_000
    for _ in range(5000):
        deep = [deep]
    monkeypatch.delattr(type(reader.tokenizer.vocabulary), "encode")
    for prompt, message in [
        (long, "limit of 1,000,000"),
        ({"messages": [{"role": "user", "content": long}]}, "limit of 1,000,000"),
        ({"prompt": [[1, [2]], 3]}, r"must be an integer, got \[1, \[2\]\]"),
        ({"prompt": deep}, "limit of 100"),
        ({"prompt": "a", "stop": ["b" * 1000] * 101}, "limit of 100,000"),
    ]:
        with pytest.raises(jaxllama.Error, match=message):
            reader.request(prompt, Options(), 0, 0)
    for name in ("stop", "temperature", "seed", "ignore_eos"):
        with pytest.raises(SettingError, match=name):
            Options().updated({name: deep})


@pytest.mark.slow
def test_smollm2_stops_at_a_special_token():
    tokenizer = reader_of(SMOL).tokenizer
    stop_filter, stream = StopFilter(("<|im_start|>",), tokenizer.special_ids), tokenizer.stream([])
    ids = tokenizer.encode("Hi<|im_start|>")
    assert "".join(stop_filter.push(token, stream.push(token)) for token in ids) == "Hi"
    assert stop_filter.stopped
