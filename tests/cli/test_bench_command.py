import json
from unittest.mock import Mock

import numpy as np
import pytest
from support import TINY, run_command

import jaxllama
from jaxllama.checkpoint import read_config
from jaxllama.cli import bench

FLAGS = (f"--model={TINY}", "--mesh=tensor=1", "--dtype=float32", "--max_seq_len=256")


def test_it_gives_the_share_of_bandwidth_and_writes_a_trace(tmp_path, capsys):
    short = "--prompt_len=20", "--max_gen_len=6", "--repeats=1", f"--profile_dir={tmp_path}/trace"
    status, out, _ = run_command(capsys, "bench", *FLAGS, *short, "--json")
    found, config = json.loads(out), read_config(TINY)
    read = 4 * (config.n_params - config.vocab_size * config.dim) * found["decode_tokens_per_s"]
    assert status == 0
    assert found["bandwidth_share"] == pytest.approx(read / found["memory_bytes_per_s"])
    assert list(tmp_path.rglob("*.xplane.pb"))


def test_only_the_steps_that_decode_every_row_count():
    def rate(*rows):
        timings = [Mock(first_token_s=times[0], step_s=np.diff(times)) for times in rows]
        llm = Mock(**{"generate.return_value": [Mock(timing=each) for each in timings]})
        return bench.decode_rate_after(llm, [[0]] * len(rows), 4)

    # The step that ends at 9 has the second prompt, and the one that ends at 14 has one row.
    assert rate([4, 9, 11, 13], [9, 11, 13, 14]) == 2 * 2 / 4
    with pytest.raises(jaxllama.Error, match="Raise --max_gen_len"):
        rate([1, 2, 3, 4], [4, 5, 6, 7])


@pytest.mark.slow
def test_rows_with_long_contexts_decode_together(capsys):
    batch = "--batch_size=12", "--context_len=200", "--max_gen_len=4", "--repeats=1"
    status, out, _ = run_command(capsys, "bench", *FLAGS, *batch)
    assert (status, "Decode at batch 12" in out) == (0, True)


def test_many_requests_are_timed_offline_and_at_a_rate(capsys):
    requests = "--num_prompts=4", "--input_len=20", "--output_len=5"
    status, out, _ = run_command(capsys, "bench", *FLAGS, *requests)
    assert status == 0
    assert out.startswith("4 requests offline: 80 tokens in and 20 out, in ")
    assert out.count("99th percentile") == 3

    status, out, _ = run_command(capsys, "bench", *FLAGS, *requests, "--request_rate=40", "--json")
    found = json.loads(out)
    assert (status, found["request_rate"]) == (0, 40)
    assert found["duration"] > 4 / 40
    assert found["total_token_throughput"] == pytest.approx(100 / found["duration"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--batch_size=4", "--max_batch_size=1"], "--max_batch_size of 4"),
        (["--batch_size=4", "--cache_tokens=256"], "--cache_tokens of 320"),
        (["--max_gen_len=250"], "--max_seq_len of 266"),
        (["--draft=lookup"], "nothing of --draft"),
        (["--request_rate=2"], "--request_rate needs --num_prompts"),
        (["--num_prompts=0"], "num_prompts must be a whole number, 1 or more"),
        (["--num_prompts=100000"], "over its limit of 33,554,432"),
        (["--num_prompts=1"], "has 400 tokens, and a row holds 256"),
        (["--num_prompts=1", "--input_len=9", "--cache_tokens=64"], "a row holds 64"),
        (["--num_prompts=1", "--request_rate=0"], "request_rate must be"),
        (["--num_prompts=1", "--request_rate=inf"], "leave it out to send all"),
        (["--num_prompts=1", "--batch_size=2"], "--batch_size does not apply"),
    ],
)
def test_what_would_give_a_misleading_figure_is_refused(capsys, flags, message):
    status, _, err = run_command(capsys, "bench", *FLAGS, *flags)
    assert (status, message in err, "Loaded" in err) == (1, True, False)
