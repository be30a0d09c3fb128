"""Many rows at once, against transformers or without prefix caching, in tokens per second."""

import numpy as np

from benchmarks.measuring import Bench, report, timed
from benchmarks.models import GREEDY, load
from benchmarks.transformers_peer import Transformers
from jaxllama.cli.bench import SHORT_PROMPT, decode_rate, random_prompts

ROWS = 8


def steady(bench: Bench) -> None:
    peer, shape = Transformers(bench.model, bench.threads), (ROWS, SHORT_PROMPT, 32)
    with load(bench) as llm:
        rates = bench.take_turns(
            {
                "ours": lambda: decode_rate(llm, *shape, temperature=0),
                "peer": lambda: peer.decode_rate(*shape),
            }
        )
    report(f"Decode at batch {ROWS}", rates["ours"], "transformers", rates["peer"])


def ragged(bench: Bench, count: int = 64) -> None:
    """One run each: the peer's takes many minutes."""
    rng, peer = np.random.default_rng(0), Transformers(bench.model, bench.threads)
    lengths, limits = (rng.integers(16, most + 1, count).tolist() for most in (512, 256))
    with load(bench, max_batch_size=ROWS) as llm:
        vocab = llm.config.vocab_size
        llm.generate([random_prompts(vocab, 1, n)[0] for n in (16, 200)], max_gen_len=2)
        prompts = [random_prompts(vocab, 1, length)[0] for length in lengths]
        rows = [{"prompt": p, "max_gen_len": n} for p, n in zip(prompts, limits, strict=True)]
        ours = timed(lambda: llm.generate(rows, **GREEDY))
    groups = [slice(i, i + ROWS) for i in range(0, count, ROWS)]
    theirs = timed(lambda: [peer.generate(prompts[g], max(limits[g])) for g in groups])
    tokens = sum(limits)
    report(f"{count} ragged prompts", tokens / ours, "transformers", tokens / theirs)


def shared_prefix(bench: Bench, count: int = 32) -> None:
    """One run each, with prompts that no earlier run has cached."""
    with load(bench, max_batch_size=ROWS) as llm:

        def rate(count: int, prefixes: int) -> float:
            starts = random_prompts(llm.config.vocab_size, prefixes, 512)
            ends = random_prompts(llm.config.vocab_size, count, 16)
            prompts = [starts[i % prefixes] + end for i, end in enumerate(ends)]
            return count * 8 / timed(lambda: llm.generate(prompts, max_gen_len=8, **GREEDY))

        rate(2, 1)
        report(f"{count} prompts sharing 512", rate(count, 1), "no sharing", rate(count, count))
