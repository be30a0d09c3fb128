"""A results file records what made it, and `--resume` cannot mix two runs."""

import contextlib
import dataclasses
import json
import resource
import shutil
from pathlib import Path

import numpy as np
import pytest
from checkpoint.checkpoint_files import random_meta_weights, write_meta
from support import REFERENCE, TINY, run_command

from convert import convert
from jaxllama.checkpoint import open_checkpoint
from jaxllama.checkpoint.fingerprint import fingerprint, sample
from jaxllama.cli import generate, shared_flags
from jaxllama.cli.results_file import completion_fields, drafts_fields
from jaxllama.frontend.outputs import Completion, Timing
from jaxllama.sampling.options import Options
from jaxllama.superposed.results import Draft, Drafts
from jaxllama.utils import strict_json

DATA = REFERENCE.parent
# The command that wrote the fixtures.
FLAGS = [f"--model={TINY}", "--mesh=tensor=1", "--dtype=float32", "--max_seq_len=256"]
FLAGS += ["--max_gen_len=3", "--prompt=a", "--prompt=b", "--output_file=out"]
SEED = "--seed=3"


@pytest.fixture
def run(capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)

    def run(*flags, status=0):
        code, _, err = run_command(capsys, "generate", *FLAGS, *flags)
        assert code == status, err
        return err

    return run


@pytest.fixture
def no_model(monkeypatch):
    """Writes results that hold only what `--resume` reads, so that nothing compiles."""

    def write(llm, job, flags):
        for request in job.requests:
            seed = {"seed": request.seed} if isinstance(job.options, Options) else {}
            job.put(request, {"prompt_tokens": request.prompt, **seed})

    monkeypatch.setattr(shared_flags, "load_model", lambda prepared: None)
    monkeypatch.setattr(generate, "_run", write)


def records(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


@pytest.mark.parametrize("version", [0, 1, 2])
def test_a_stored_file_resumes_and_each_line_stays_a_result(run, version):
    stored = DATA / f"results-v{version}.jsonl"
    Path("out").write_text(stored.read_text()[:-20])
    assert "1 of 2" in run(SEED, "--resume")
    assert [r["tokens"] for r in records("out")] == [r["tokens"] for r in records(stored)]
    new, released = records("out")[1], records(DATA / "results-v0.jsonl")[1]
    assert (new.keys() >= released.keys(), new["format_version"]) == (True, 2)
    assert "2 of 2" in run(SEED, "--resume")


@pytest.mark.parametrize(
    ("first", "then", "name"),
    [
        ("", f"--model={REFERENCE}/meta-llama1", "model"),
        ("", "--random_weights", "model"),
        ("", f"--tokenizer_path={REFERENCE}/olmo-tied", "tokenizer"),
        ("", f"--adapter={DATA}/adapter-v1", "adapter"),
        ("", "--quantize=int8", "quantize"),
        ("--quantize=int8", "--quantize=int4", "quantize"),
        ("", "--dtype=bfloat16", "dtype"),
        ("", "--cache_dtype=int8", "cache_dtype"),
        ("--cache_dtype=int8", "", "cache_dtype"),
        ("", "--reproducible", "reproducible"),
        ("--reproducible", "", "reproducible"),
        ("", "--temperature=0.5", "temperature"),
        ("", "--stop=.", "stop"),
        ("", "--top_logprobs=2", "top_logprobs"),
        ("", "--max_seq_len=4", "max_seq_len"),
        (SEED, "", "seed"),
        ("--n_drafts=2", "--n_drafts=3", "n_drafts"),
        ("--n_drafts=3", "--n_drafts=3 --temperature=1", "temperature"),
        ("--n_drafts=3", "--ngrams=store", "ngrams"),
        ("--ngrams=store", "--ngrams=store --alpha=0.1", "alpha"),
        ("--ngrams=store", "--ngrams=store --smoothing=none", "smoothing"),
    ],
    ids=lambda text: text.replace(str(DATA), ""),
)
def test_a_mix_is_refused_by_name(run, no_model, first, then, name):
    Path("store").symlink_to(DATA / "ngrams-v1" / "corpus.ngrams")
    run(*first.split())
    written = Path("out").read_bytes()
    assert f"out, line 1 differs in {name}: " in run(*then.split(), "--resume", status=1)
    assert Path("out").read_bytes() == written


def test_what_changes_no_result_may_change(run, no_model):
    run("--quantize=int8")
    shutil.copytree(TINY, "moved")
    others = "--model=moved --mesh=tensor=2 --max_batch_size=1 --max_seq_len=99 --draft=lookup"
    assert "2 of 4" in run("--quantize=int8", *others.split(), "--num_samples=2", "--resume")


def test_other_weights_at_the_same_path_are_refused(run, no_model, tmp_path):
    weights = random_meta_weights()
    run(f"--model={write_meta(tmp_path / 'model', weights, 1)}")
    shutil.rmtree("model")
    weights["layers.0.attention.wk.weight"][5, 7] += 1
    write_meta(tmp_path / "model", weights, 1)
    assert "differs in model" in run("--model=model", "--resume", status=1)


def test_a_model_with_heads_zeroed_in_the_middle_of_a_matrix_is_refused(run, no_model, tmp_path):
    weights, sizes = (
        random_meta_weights(384, 384, 1024),
        {"dim": 384, "n_heads": 8, "n_kv_heads": 8},
    )
    run(f"--model={write_meta(tmp_path / 'first', weights, 1, **sizes)}")
    weights["layers.0.attention.wv.weight"][48:-48] = 0
    write_meta(tmp_path / "second", weights, 1, **sizes)
    assert "differs in model" in run("--model=second", "--resume", status=1)


def test_every_weight_and_the_config_count_but_the_files_dtype_does_not():
    config, matrix = open_checkpoint(TINY).config, np.zeros((3000, 1000), np.float16)

    def of(config, matrix):
        return fingerprint(config, [("a", matrix)], np.dtype(np.float32))

    first = of(config, matrix)
    assert of(config, matrix.astype(np.float32)) == first
    assert of(dataclasses.replace(config, rope_theta=5e5), matrix) != first
    matrix[2500, 500] = 1
    assert of(config, matrix) != first


def test_a_file_of_version_1_with_ngrams_resumes_and_still_refuses_another_model(run, no_model):
    shutil.copy(DATA / "results-v1-ngrams.jsonl", "out")
    flags = f"--ngrams={DATA}/ngrams-v1/corpus.ngrams", "--resume"
    assert "2 of 2" in run(*flags)
    assert "differs in model" in run(f"--model={REFERENCE}/meta-llama1", *flags, status=1)


def test_a_file_that_cannot_grow_is_named_with_the_way_to_resume(run, no_model):
    run(SEED)
    whole, usual = Path("out").read_bytes(), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (len(whole) - 20, usual[1]))
    try:
        said = run(SEED, "--overwrite", status=1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, usual)
    assert "Error: Cannot write out: File too large" in said
    assert "with --resume" in said
    assert Path("out").read_bytes() == whole.splitlines(keepends=True)[0]
    assert "1 of 2" in run(SEED, "--resume")
    assert Path("out").read_bytes() == whole


@pytest.mark.parametrize(
    ("change", "message"),
    [({"format_version": 3}, "Upgrade jaxllama"), ({"made_by": 1}, "is not a result")],
)
def test_a_later_or_damaged_record_is_refused(run, change, message):
    Path("out").write_text(json.dumps(records(DATA / "results-v1.jsonl")[0] | change) + "\n")
    assert message in run(SEED, "--resume", status=1)


def test_results_are_valid_json_whatever_their_numbers():
    def written(fields):
        return json.loads(strict_json.dumps(fields), parse_constant=pytest.fail)

    stored, numbers = records(DATA / "results-v0.jsonl")[0], [-np.inf, np.nan, -1.5]
    completion = Completion(
        **{name: stored[name] for name in ("text", "tokens", "prompt_tokens", "seed")},
        finish_reason="length",
        logprobs=numbers,
        top_logprobs=[dict(enumerate(numbers))],
        full_logprobs=np.array([numbers], np.float32),
        timing=Timing(**stored["timing"] | {"tokens_per_s": np.inf}),
    )
    got, expected = written(completion_fields(completion)), [np.finfo(np.float32).min, None, -1.5]
    assert got["logprobs"] == got["full_logprobs"][0] == expected
    assert list(got["top_logprobs"][0].values()) == expected
    assert got["timing"]["tokens_per_s"] is None

    draft = Draft(text="", tokens=[], score=-np.inf, perplexity=np.inf)
    found = Drafts(alive=[draft], finished=[], prompt_tokens=[], ngram_s=0, states=None)
    (alive,) = written(drafts_fields(found))["alive"]
    assert (alive["score"], alive["perplexity"]) == (expected[0], None)


YARN = {"rope_type": "yarn", "factor": 2.0}


@pytest.mark.parametrize(
    ("read", "ignored", "named"),
    [
        ({}, {"sliding_window": 4096}, None),
        ({"rope_scaling": YARN}, {"sliding_window": 4096}, None),
        ({}, {"sliding_window": 4}, "sliding_window"),
        ({"rope_scaling": YARN}, {"rope_scaling": YARN | {"attn_factor": 0.9}}, "attn_factor"),
        (
            {"rope_scaling": YARN},
            {"rope_theta": None, "rope_parameters": {"rope_theta": 5e5}},
            "rope_theta",
        ),
    ],
)
def test_results_from_when_a_key_was_ignored(run, no_model, tmp_path, read, ignored, named):
    config = convert(TINY, tmp_path / "model", to="hf") / "config.json"
    config.write_text(json.dumps(values := json.loads(config.read_text()) | read))
    old, line = open_checkpoint(config.parent), records(DATA / "results-v1.jsonl")[0]
    run(SEED, "--model=model")
    line["made_by"] = records("out")[0]["made_by"] | {"model": sample(old.config, old.tensors)}
    Path("out").write_text(json.dumps(line) + "\n")
    config.write_text(json.dumps(values | ignored))
    said = run(SEED, "--model=model", "--resume", status=int(bool(named)))
    assert (f"without the config's {named}" if named else "1 of 2") in said


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_standard_output_that_is_full_is_named(capsys, no_model):
    with Path("/dev/full").open("w") as full, contextlib.redirect_stdout(full):
        status, _, err = run_command(capsys, "generate", *FLAGS[:-1], "--json")
    assert (status, "Cannot write the output: No space left on device. Make" in err) == (1, True)
