"""The model under test: loaded here, or written as a GGUF file for the peers."""

import re
from pathlib import Path
from typing import Any

import jaxllama
from benchmarks.llama_cpp_peer import quantize_gguf, write_gguf
from benchmarks.measuring import Bench

PEER_KINDS = {"bfloat16": "BF16", "int8": "Q8_0", "int4": "Q4_0"}
PRESET = "llama3.2-1b"  # gets random weights
TOKENS = 48  # that one row decodes
GREEDY: dict[str, Any] = {"temperature": 0, "ignore_eos": True, "ignore_generation_config": True}


def load(bench: Bench, **settings: object) -> jaxllama.LLM:
    defaults = {"mesh": "tensor=1", "dtype": "bfloat16", "random_weights": bench.model == PRESET}
    return jaxllama.load(bench.model, **defaults | settings)  # type: ignore[arg-type]


def gguf_file(bench: Bench, peer_kind: str) -> Path:
    folder, name = bench.gguf_dir or bench.scratch, re.sub(r"[^\w.-]", "_", bench.model)
    path, unfinished = (folder / f"{name}-{peer_kind}.{suffix}" for suffix in ("gguf", "part"))
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        if peer_kind == "BF16":
            with load(bench) as llm:
                write_gguf(llm, unfinished)
        else:
            quantize_gguf(gguf_file(bench, "BF16"), unfinished, peer_kind)
        unfinished.rename(path)
    return path


def load_kind(bench: Bench, kind: str, **settings: object) -> jaxllama.LLM:
    return load(bench, quantize=None if kind == "bfloat16" else kind, **settings)
