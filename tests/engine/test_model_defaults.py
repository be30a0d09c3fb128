"""What generation_config.json states is the default in Python, on the command line and served."""

import asyncio
import io
import json
import math
import shutil

import pytest
from support import TINY, load, run_command

import jaxllama
from convert import convert
from jaxllama.loading import prepare
from jaxllama.sampling.options import Options
from jaxllama.server.dispatch import Dispatcher
from jaxllama.server.routes.completions import CompletionRequest
from jaxllama.server.service import OPENAI_SAMPLING
from jaxllama.superposed.options import SuperposedOptions

PROMPT = [1, 7, 9]
SETTINGS = {"mesh": "tensor=1", "dtype": "float32", "max_seq_len": 256}
FLAGS = [f"--{name}={value}" for name, value in SETTINGS.items()]
STATED = {"do_sample": False, "top_k": -1, "repetition_penalty": 1.3, "max_new_tokens": 12}
MEANT = {"temperature": 0, "repetition_penalty": 1.3, "max_gen_len": 12}


@pytest.fixture
def stating(tmp_path):
    def write(**values):
        folder = shutil.copytree(TINY, tmp_path / "model", dirs_exist_ok=True)
        (folder / "generation_config.json").write_text(json.dumps(values))
        return folder

    return write


@pytest.fixture(scope="module")
def plain():
    with load() as llm:
        yield llm


def request(folder, prompt=PROMPT, settings=(), **given):
    reader = prepare(folder, **SETTINGS | dict(settings)).input_processor
    return reader.request(prompt, Options().updated(given), 0, 0)


def served(folder, *bodies):
    """The completion that each body gets, by way of the server's own calls."""

    async def answer(llm, body):
        job = CompletionRequest(**body).job(llm, OPENAI_SAMPLING)
        async with Dispatcher(llm).stream(job) as stream:
            return [chunk async for chunks in stream for chunk in chunks][-1].completion

    llm = load(folder)
    return [asyncio.run(answer(llm, {"prompt": "The cat"} | body)) for body in bodies]


def test_the_file_is_the_default_in_all_three(stating, plain, capsys):
    whole = plain.generate("The cat", **MEANT).text
    stop = whole[-4:]
    expected = whole[: whole.index(stop)]
    folder = stating(**STATED, temperature=0.6, stop_strings=[stop])
    llm = load(folder)
    assert llm.generate("The cat").text == expected != ""
    assert llm.generate("The cat", stop=None).text == whole
    assert [done.text for done in served(folder, {}, {"stop": []})] == [expected, whole]

    def command(*flags):
        flags = f"--model={folder}", "--prompt=The cat", "--json", *FLAGS, *flags
        return json.loads(run_command(capsys, "generate", *flags)[1])["text"]

    assert command() == expected
    sampled = plain.generate("The cat", **MEANT | {"temperature": 0.8}, seed=1, stop=stop).text
    assert command("--temperature=0.8", "--seed=1") == sampled != expected
    assert llm.generate({"prompt": "The cat", "temperature": 0.8}, seed=1).text == sampled


def test_the_server_falls_back_on_openais_defaults_and_draws_a_seed_for_minus_one(stating, plain):
    bodies = {"seed": 3}, {"seed": 3, "top_k": -1}, {"seed": -1}, {"seed": -1}
    few, every, *drawn = served(stating(top_k=2), *bodies)
    openais = {"temperature": 1, "top_p": 1, "max_gen_len": 16, "seed": 3}
    assert few.tokens == plain.generate("The cat", top_k=2, **openais).tokens
    assert every.tokens == plain.generate("The cat", **openais).tokens != few.tokens
    assert drawn[0].seed != drawn[1].seed


@pytest.mark.parametrize(
    ("stated", "given", "meant"),
    [
        ({"top_k": 20.0, "min_p": 0.1, "top_p": None}, {}, {"top_k": 20, "min_p": 0.1}),
        ({"do_sample": True, "temperature": 0.6}, {}, {"temperature": 0.6}),
        ({"do_sample": False, "temperature": -1}, {}, {"temperature": 0}),
        ({"top_p": 0.5, "top_k": 5}, {"top_p": 0.95, "top_k": 0}, {}),
        (STATED, {"ignore_generation_config": True}, {}),
        ({"max_length": 9}, {}, {"max_length": 9}),
        ({"max_length": 3}, {}, {}),
        ({"max_length": 9}, {"max_gen_len": 256}, {}),
        ({"max_length": 9, "max_new_tokens": 20}, {}, {"max_gen_len": 20}),
        ({"min_length": 5}, {}, {"min_gen_len": 2}),
        ({"min_length": 9, "min_new_tokens": 4}, {}, {"min_gen_len": 4}),
        ({"stop_strings": "x"}, {"stop": "y"}, {"stop": "y"}),
        ({"max_new_tokens": 4}, {"regex": "a"}, {"regex": "a", "max_gen_len": 4}),
        ({"suppress_tokens": [2, 5]}, {"regex": "a"}, {"regex": "a", "logit_bias": {5: -math.inf}}),
        ({"encoder_no_repeat_ngram_size": 4}, {}, {}),
        ({"stop_strings": ["x"], "min_new_tokens": 4}, {"regex": "a"}, {"regex": "a"}),
        (
            {"suppress_tokens": [5, 6, 9999], "bad_words_ids": [[2], [7]]}
            | {"sequence_bias": [[[8], 1.5]]},
            {"logit_bias": {6: 1}},
            {"logit_bias": {5: -math.inf, 6: 1, 7: -math.inf, 8: 1.5}},
        ),
        ({"num_beams": 1, "typical_p": 1.0, "length_penalty": 2, "use_cache": False}, {}, {}),
    ],
)
def test_each_key_sets_its_option(stating, stated, given, meant):
    assert request(stating(**stated), **given).options == Options(**meant)


@pytest.mark.parametrize(
    ("stated", "unchanged"),
    [
        ({"num_beams": 4}, None),
        ({"no_repeat_ngram_size": 3}, None),
        ({"no_repeat_ngram_size": 30}, {"max_gen_len": 27}),
        ({"encoder_no_repeat_ngram_size": 3}, None),
        ({"bad_words_ids": [[5, 6]]}, None),
        ({"sequence_bias": {"(5,)": 1}}, None),
        ({"typical_p": 0.9}, {"temperature": 0}),
        ({"penalty_alpha": 0.6}, {"temperature": 0.8}),
        ({"top_p": 7}, {"top_p": 0.9}),
        ({"top_k": "50"}, {"temperature": 0}),
        ({"do_sample": "no"}, {"temperature": 1}),
        ({"stop_strings": [""]}, {"stop": None}),
    ],
)
def test_a_key_that_cannot_be_honoured_refuses_the_calls_it_would_change(
    stating, stated, unchanged
):
    folder, (key,) = stating(**stated), stated
    with pytest.raises(jaxllama.Error, match=rf"json sets {key} .* ignore_generation_config"):
        request(folder)
    assert request(folder, ignore_generation_config=True).options == Options()
    if unchanged:
        assert request(folder, **unchanged).options == Options(**unchanged)


def test_a_calls_defaults_give_way_to_the_file_and_to_its_own_options(stating):
    defaults = {"top_k": 3, "top_p": 0.5, "min_p": 0.2}
    options = request(stating(top_k=7), defaults=defaults, top_p=0.9).options
    assert (options.top_k, options.top_p, options.min_p) == (7, 0.9, 0.2)
    with pytest.raises(jaxllama.Error, match="hooks holds for a whole call"):
        Options(defaults={"hooks": {}})


def test_such_a_key_leaves_scores_and_drafts_alone(stating, plain):
    llm = load(stating(num_beams=4, max_new_tokens=1))
    assert llm.score(PROMPT).total == plain.score(PROMPT).total
    reader = prepare(stating(num_beams=4, max_new_tokens=1), **SETTINGS).input_processor
    assert SuperposedOptions().request(reader, PROMPT, 0).end == 13


def test_the_files_length_gives_way_to_a_smaller_cache(stating):
    folder = stating(max_new_tokens=200)
    assert request(folder, settings={"cache_tokens": 96}).end == 96


def test_a_requests_zero_wins_over_the_file(stating, plain):
    folder = stating(do_sample=False, frequency_penalty=-2)
    penalized, free = served(folder, {}, {"frequency_penalty": 0})
    expected = plain.generate("The cat", temperature=0, max_gen_len=16).tokens
    assert free.tokens == expected != penalized.tokens


@pytest.mark.parametrize("to", ["orbax", "hf"])
def test_converting_and_saving_keep_every_setting(stating, tmp_path, to):
    stated = STATED | {"stop_strings": ["x"], "typical_p": 0.5}
    folder = stating(**stated)
    load(convert(folder, tmp_path / "converted", to=to)).save(tmp_path / "saved", to=to)
    assert request(tmp_path / "saved").options == Options(**MEANT, stop="x")
    with pytest.raises(jaxllama.Error, match="typical_p"):
        request(tmp_path / "saved", temperature=1)


@pytest.mark.slow
def test_the_harness_ignores_the_file(stating, plain):
    pytest.importorskip("lm_eval")
    from types import SimpleNamespace

    from jaxllama.evaluation.harness import HarnessModel

    asked = [SimpleNamespace(args=("The cat", {"until": [], "max_gen_toks": 12}))]
    llm = load(stating(repetition_penalty=0.2, num_beams=2))
    expected = plain.generate("The cat", temperature=0, max_gen_len=12).text
    assert HarnessModel(llm).generate_until(asked, disable_tqdm=True) == [expected]


@pytest.mark.parametrize("version", [0, 1])
def test_older_results_are_continued_without_the_file_as_they_began(stating, capsys, version):
    folder, stored = stating(temperature=0.3), TINY.parents[1] / f"results-v{version}.jsonl"
    output = folder.parent / "out.jsonl"
    output.write_text(stored.read_text()[:-20])
    command = "generate", f"--model={folder}", "--prompt=a", "--prompt=b", "--seed=3", *FLAGS
    command += ("--max_gen_len=3", f"--output_file={output}", "--resume")
    for done in ("1 of 2", "2 of 2"):
        status, _, err = run_command(capsys, *command)
        assert (status, done in err, "json is ignored" in err) == (0, True, True), err
    new, old = (json.loads(path.read_text().splitlines()[1]) for path in (output, stored))
    assert (new["tokens"], new["made_by"]["temperature"]) == (old["tokens"], 0.8)


def test_a_constraint_may_end_though_the_file_bans_the_end(stating):
    llm = load(stating(suppress_tokens=[2], max_new_tokens=8))
    assert llm.generate("Hi", choices=["a", "b"]).text in ("a", "b")


def test_stop_token_ids_have_a_limit():
    assert len(Options(stop_token_ids=range(1024)).stop_token_ids) == 1024
    with pytest.raises(jaxllama.Error, match="stop_token_ids is over its limit of 1,024"):
        Options(stop_token_ids=range(1025))


def test_chat_sends_no_command_to_the_model(stating, plain, capsys, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("/help\n/rest\n//help\n/exit\nHi\n"))
    status, out, err = run_command(capsys, "chat", f"--model={stating(**STATED)}", *FLAGS)
    reply = plain.chat([{"role": "user", "content": "/help"}], **MEANT).text
    assert (status, out) == (0, reply + "\n")
    assert err.count("/reset  forgets") == 2
    assert "There is no command /rest" in err
