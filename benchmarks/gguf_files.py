"""jaxllama beside llama.cpp on the same GGUF files: ids, perplexity, speed, memory and loading.

    python -m benchmarks.gguf_files --model=HuggingFaceTB/SmolLM2-1.7B-Instruct \
        --text=wikitext-2-valid.txt model-Q4_K_M.gguf model-Q8_0.gguf

Make the files from that model with llama.cpp's convert_hf_to_gguf.py and its quantiser.
"""

import argparse
import functools
import tempfile
import warnings
from contextlib import closing
from pathlib import Path

import jax
import numpy as np

import jaxllama
from benchmarks.llama_cpp_peer import LlamaCpp
from benchmarks.measuring import HEADING, Bench, report, timed
from benchmarks.models import TOKENS
from benchmarks.perplexity import llama_cpp_loss
from convert import convert
from jaxllama.cli.bench import SHORT_PROMPT, decode_rate, prefill_rate
from jaxllama.evaluation.perplexity import cut_windows, mean_loss
from jaxllama.ops.cpu import thread_count
from jaxllama.utils.files import read_text

PROMPT = 512
load = functools.partial(jaxllama.load, dtype="bfloat16", mesh="tensor=1")


def quality(llm: jaxllama.LLM, peer: LlamaCpp, name: str, text: str, count: int) -> None:
    assert llm.tokenizer
    ids, theirs = llm.tokenizer.encode(text, bos=False), peer.encode(text)
    same = sum(own == other for own, other in zip(ids, theirs, strict=False))
    report(f"Token ids that agree, {name}", same, "all", max(len(ids), len(theirs)))
    windows = cut_windows(ids)[:count]
    ours = np.exp(mean_loss(llm, windows))
    other = np.exp(np.mean(list(map(llama_cpp_loss(peer), windows))))
    print(f"| Perplexity, {name} | {ours:.3f} | llama.cpp | {other:.3f} | {ours / other:.4f} | |")


def speed(bench: Bench, llm: jaxllama.LLM, peer: LlamaCpp, name: str) -> None:
    sizes = 1, SHORT_PROMPT, TOKENS
    measures = {
        "Decode": {
            "ours": lambda: decode_rate(llm, *sizes, temperature=0),
            "peer": lambda: peer.decode_rate(*sizes),
        },
        f"Prefill of {PROMPT}": {
            "ours": lambda: prefill_rate(llm, PROMPT),
            "peer": lambda: peer.prefill_rate(PROMPT),
        },
    }
    for measure, contenders in measures.items():
        rates = bench.take_turns(contenders)
        report(f"{measure}, {name}", rates["ours"], "llama.cpp", rates["peer"])


def loading(bench: Bench, paths: list[Path]) -> None:
    """The files are in the page cache."""

    def seconds(path: Path) -> float:
        return timed(lambda: load(path).close())

    folder = convert(bench.model, bench.scratch / "int4", quantize="int4")
    times = bench.take_turns({str(p): functools.partial(seconds, p) for p in (folder, *paths)})
    for path in paths:
        report(f"Loading {path.stem}, s", times[str(path)], "our int4 folder", times[str(folder)])


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("--model", required=True, help="the one that the files were made from")
    parser.add_argument("--text", type=Path, required=True, help="the file to encode and score")
    parser.add_argument("--windows", type=int, default=8, help="of 512 tokens, from its start")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()
    warnings.filterwarnings("ignore", "Reading")
    print(HEADING)
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(arguments.model, thread_count(), arguments.repeats, Path(scratch))
        for path in arguments.files:
            with load(path) as llm, closing(LlamaCpp(path, bench.threads)) as peer:
                quality(llm, peer, path.stem, read_text(arguments.text), arguments.windows)
                speed(bench, llm, peer, path.stem)
                held = sum(array.nbytes for array in jax.tree.leaves(llm.model))
            report(f"Weights, {path.stem}, MB", held / 1e6, "the file", path.stat().st_size / 1e6)
        loading(bench, arguments.files)


if __name__ == "__main__":
    main()
