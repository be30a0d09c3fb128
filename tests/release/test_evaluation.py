"""`jaxllama evaluate`, and our harness class against the harness's own for transformers."""

import json
import math

import numpy as np
import pytest
from support import SMOL, TINY, assert_close, load, log_softmax, run_command

import jaxllama
from benchmarks import harness_tasks

MODEL = (f"--model={TINY}", "--mesh=tensor=1", "--dtype=float32")
TEXT = "The cat sat on the mat.\nThen it left, and nobody saw it again.\n" * 4


def test_perplexity_is_that_of_the_logits_of_whole_windows(tmp_path, capsys):
    (tmp_path / "text").write_bytes(TEXT.replace("\n", "\r\n").encode("utf-16"))
    flags = f"--text_file={tmp_path}/text", "--window=20", "--max_windows=3", "--json"
    status, out, _ = run_command(capsys, "evaluate", *MODEL, *flags)
    llm = load()
    windows = np.reshape(llm.tokenizer.encode(TEXT, bos=False)[:60], (3, 20))
    logprobs = np.take_along_axis(log_softmax(llm.logits(windows))[:, :-1], windows[:, 1:, None], 2)
    assert status == 0
    assert json.loads(out)["perplexity"] == pytest.approx(math.exp(-logprobs.mean()), rel=1e-5)
    assert json.loads(out)["tokens"] == 57


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Give one of"),
        (["--text_file=empty", "--tasks=a"], "Give one of"),
        (["--text_file=empty"], "has 0 tokens"),
        (["--text_file=~nobody-here"], "Cannot read"),
        (["--text_file=empty", "--window=1"], "window must be"),
        (["--text_file=empty", "--window=99999"], "more than max_seq_len"),
        (["--text_file=empty", "--limit=3"], "only to --tasks"),
        (["--tasks=a", "--window=3"], "only to --text_file"),
    ],
)
def test_a_mistake_is_named_before_the_model_loads(tmp_path, monkeypatch, capsys, flags, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "empty").touch()
    status, _, err = run_command(capsys, "evaluate", *MODEL, *flags)
    assert (status, "Loaded" in err) == (1, False)
    assert message in err


@pytest.mark.slow
def test_the_larger_models_perplexity_is_the_published_one(licensed_data, capsys):
    _, out, _ = run_command(
        capsys,
        "evaluate",
        "--model=HuggingFaceTB/SmolLM2-360M-Instruct",
        *MODEL[1:],
        "--json",
        f"--text_file={licensed_data}/text/wikitext-2-valid.txt",
        "--max_windows=8",
    )
    assert json.loads(out)["perplexity"] == pytest.approx(11.605, abs=0.005)


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:Some requests lose")
def test_the_harness_gives_the_same_answers_as_with_transformers(tmp_path):
    from lm_eval.models.huggingface import HFLM

    from jaxllama.evaluation.harness import HarnessModel

    tasks = harness_tasks.write(tmp_path, questions=4)
    # So short that passages take two windows, and some contexts are cut.
    llm = load(SMOL, max_seq_len=48)
    ours, theirs = (
        harness_tasks.answers(model, tasks.values())
        for model in (
            HarnessModel(llm),
            HFLM(SMOL, dtype="float32", device="cpu", batch_size=8, max_length=48),
        )
    )
    assert ours["generation"] == theirs["generation"]
    assert len(set(np.ravel(ours["generation"]))) > 1

    # A logit is a sum of `dim` products that reaches 32, and each addition rounds by up to 2**-24
    # of that. Such errors add like a random walk, in each of the two libraries. A total can err by
    # this for every token, since one library's rounding may lean one way.
    token_error = 2 * 32 * 2**-24 * math.sqrt(llm.config.dim)

    def bound(text):
        return token_error * len(llm.tokenizer.encode(text))

    for i, line in enumerate((tmp_path / "questions.jsonl").read_text().splitlines()):
        question = json.loads(line)
        for j, choice in enumerate(question["choices"]):
            assert_close(ours["choice"][i][j], theirs["choice"][i][j], bound(f" {choice}"))
        passage = f"{question['story']} {question['story']}"
        assert_close(ours["passages"][i], theirs["passages"][i], bound(passage))


@pytest.mark.slow
@pytest.mark.harness
def test_tasks_run_from_the_command_line(tmp_path, capsys):
    from jaxllama.evaluation.harness import HarnessModel

    tasks = harness_tasks.write(tmp_path, questions=3)
    status, out, _ = run_command(capsys, "evaluate", *MODEL, f"--tasks={tasks['choice']}", "--json")
    model = HarnessModel(load(max_seq_len=1024))
    picked = np.array(harness_tasks.answers(model, [tasks["choice"]])["choice"])[..., 0, 0].argmax(
        1
    )
    lines = (tmp_path / "questions.jsonl").read_text().splitlines()
    right = [json.loads(line)["label"] for line in lines]
    assert (status, json.loads(out)["choice"]["acc,none"]) == (0, np.mean(picked == right))

    flags = f"--tasks={tasks['choice']}", "--num_fewshot=5"
    status, _, err = run_command(capsys, "evaluate", *MODEL, *flags)
    assert (status, "cannot give --num_fewshot=5" in err, "Loaded" in err) == (1, True, False)
    (tmp_path / "questions.jsonl").unlink()
    status, _, err = run_command(capsys, "evaluate", *MODEL, f"--tasks={tasks['choice']}")
    assert (status, "Cannot load the task" in err, "Loaded" in err) == (1, True, False)
    with pytest.raises(jaxllama.Error, match="num_beams"):
        model._prompt("a", {"num_beams": 4})


@pytest.mark.harness
def test_the_default_context_cuts_no_request_that_the_model_could_take(monkeypatch):
    from lm_eval.api.instance import Instance

    from jaxllama.evaluation import harness

    monkeypatch.setattr(harness, "DEFAULT_CONTEXT", 256)
    llm, request = load(), Instance("loglikelihood", {}, (TEXT * 3 + "The", " end"), 0)
    with pytest.raises(jaxllama.Error, match="256 by default, which would change the score"):
        harness.HarnessModel(llm).loglikelihood([request])
    with pytest.warns(UserWarning, match="lose their beginning"):
        harness.HarnessModel(llm, truncate=True).loglikelihood([request])


@pytest.mark.harness
def test_the_harness_keeps_the_end_of_a_context_that_is_too_long():
    from lm_eval.api.instance import Instance

    from jaxllama.evaluation.harness import HarnessModel

    llm, context = load(), TEXT * 3 + "The"
    with pytest.warns(UserWarning, match="lose their beginning"):
        request = Instance("loglikelihood", {}, (context, " end"), 0)
        [(total, _)] = HarnessModel(llm).loglikelihood([request])
    ids = llm.tokenizer.encode(context + " end")
    count = len(ids) - len(llm.tokenizer.encode(context))
    logprobs = log_softmax(llm.logits(ids[-257:-1]))[range(256), ids[-256:]]
    assert_close(total, logprobs[-count:].sum())


@pytest.mark.harness
def test_the_harness_scores_an_answer_that_finishes_a_word():
    from lm_eval.api.instance import Instance

    from jaxllama.evaluation.harness import HarnessModel

    llm, context, answers = load(), "It is the end of th", ["e", "at", "rough"]
    assert len(llm.tokenizer.encode(context + "e")) <= len(llm.tokenizer.encode(context))
    requests = [Instance("loglikelihood", {}, (context, answer), 0) for answer in answers]
    totals = [total for total, _ in HarnessModel(llm).loglikelihood(requests)]
    assert_close(totals, [score.total for score in llm.score(context, answers)])
    assert max(totals) < 0
