"""Measures building, opening and searching an n-gram store of synthetic, Zipf-distributed ids.

    python -m benchmarks.ngram_store                      # 200 million tokens; needs 2 GB of disk
    python -m benchmarks.ngram_store --vocab_size=49152 --keep=zipf.ngrams

Token i is drawn with a probability in proportion to 1 / (i + 1), in documents of 1,000. The sort
and the build take turns, each in a process of its own. Peak memory includes the input. Linux only.
"""

import argparse
import concurrent.futures
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jaxllama.superposed.ngrams import store as ngram_store
from jaxllama.superposed.ngrams.index import build_index
from jaxllama.superposed.options import WEIGHTS

DOCUMENT = 1000


def zipf(vocab_size: int, size: int, seed: int) -> np.ndarray:
    # A table with an entry for each 2**-24 of probability is much quicker than a search.
    mass = np.cumsum(1 / np.arange(1, vocab_size + 1))
    shares = np.diff(np.rint(mass / mass[-1] * 2**24).astype(int), prepend=0)
    table = np.repeat(np.arange(vocab_size, dtype=np.uint32), shares)
    rng, ids = np.random.default_rng(seed), np.empty(size, np.uint32)
    for piece in np.array_split(ids, 100):
        piece[:] = table[rng.integers(0, len(table), len(piece))]
    return ids


def time_sort(size: int) -> float:
    keys = np.random.default_rng(0).integers(0, 2**64, size, np.uint64)
    began = time.perf_counter()
    np.sort(keys)
    return time.perf_counter() - began


def time_build(corpus: Path, vocab_size: int, store: Path) -> tuple[float, float, float]:
    """The seconds to build and to save, and the peak gigabytes."""
    ids = np.load(corpus)
    began = time.perf_counter()
    index = build_index(ids.reshape(-1, DOCUMENT), vocab_size, 6)
    built = time.perf_counter()
    ngram_store.write(store, index, "synthetic")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    return built - began, time.perf_counter() - built, peak


def write_corpus(corpus: Path, vocab_size: int, size: int) -> None:
    np.save(corpus, zipf(vocab_size, size, 0))


def alone(work: Callable[..., Any], *arguments: Any) -> Any:
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(work, *arguments).result()


def bytes_read() -> int:
    fields = Path("/proc/self/io").read_text().split()
    return int(fields[fields.index("read_bytes:") + 1])


def time_look_ups(store: Path, drafts: int, steps: int, whole: bool = False) -> float:
    """The mean milliseconds of a step, in a store that was just opened. No two drafts are alike."""
    index, _ = ngram_store.read(store)
    ids = zipf(index.vocab_size, steps * drafts * 8, 1).reshape(steps, -1)
    began = time.perf_counter()
    for row in ids:
        contexts, candidates = row[: 5 * drafts].reshape(-1, 5), row[5 * drafts :]
        index.probabilities(contexts.tolist(), WEIGHTS, None if whole else candidates.tolist())
    return (time.perf_counter() - began) / steps * 1e3


def report_searches(store: Path) -> None:
    with store.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    before, began = bytes_read(), time.perf_counter()
    ngram_store.read(store)
    seconds, read = time.perf_counter() - began, bytes_read() - before
    print(f"opening from disk: {seconds * 1e3:.1f} ms, {read / 1e6:.1f} MB read")
    for drafts in (3, 8):
        print(f"look-ups in memory, {drafts} drafts: {time_look_ups(store, drafts, 256):.2f} ms")
    print(f"whole vocabulary, 3 drafts: {time_look_ups(store, 3, 32, whole=True):.1f} ms")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--millions", type=int, default=200, help="of tokens")
    parser.add_argument("--vocab_size", type=int, default=128_256)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--keep", type=Path, help="where to leave the store")
    args = parser.parse_args()
    size = args.millions * 10**6
    with tempfile.TemporaryDirectory() as folder:
        corpus, store = Path(folder, "ids.npy"), args.keep or Path(folder, "zipf.ngrams")
        alone(write_corpus, corpus, args.vocab_size, size)
        runs = [
            (alone(time_sort, size), *alone(time_build, corpus, args.vocab_size, store))
            for _ in range(args.repeats)
        ]
        sort_s, build_s, save_s, peak = map(statistics.median, zip(*runs, strict=True))
        print("sort s, build s, save s, peak GB:", np.round(runs, 2).tolist())
        print(
            f"np.sort {sort_s:.1f} s; build {build_s:.1f} s ({build_s / sort_s:.1f} sorts); save "
            f"{save_s:.1f} s; peak {peak:.2f} GB; {store.stat().st_size / size:.2f} bytes a token"
        )
        report_searches(store)


if __name__ == "__main__":
    main()
