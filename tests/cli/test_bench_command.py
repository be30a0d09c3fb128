import json

import pytest
from support import TINY, run_command

from jaxllama.checkpoint import read_config

FLAGS = (f"--model={TINY}", "--mesh=tensor=1", "--dtype=float32", "--max_seq_len=256")


def test_it_gives_the_share_of_bandwidth_and_writes_a_trace(tmp_path, capsys):
    short = "--prompt_len=20", "--max_gen_len=6", "--repeats=1", f"--profile_dir={tmp_path}/trace"
    status, out, _ = run_command(capsys, "bench", *FLAGS, *short, "--json")
    found, config = json.loads(out), read_config(TINY)
    read = 4 * (config.n_params - config.vocab_size * config.dim) * found["decode_tokens_per_s"]
    assert status == 0
    assert found["bandwidth_share"] == pytest.approx(read / found["memory_bytes_per_s"])
    assert list(tmp_path.rglob("*.xplane.pb"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--batch_size=4", "--max_batch_size=1"], "--max_batch_size of 4"),
        (["--batch_size=4", "--cache_tokens=256"], "--cache_tokens of 320"),
        (["--max_gen_len=250"], "--max_seq_len of 266"),
        (["--draft=lookup"], "nothing of --draft"),
    ],
)
def test_what_would_give_a_misleading_figure_is_refused(capsys, flags, message):
    status, _, err = run_command(capsys, "bench", *FLAGS, *flags)
    assert (status, message in err, "Loaded" in err) == (1, True, False)
