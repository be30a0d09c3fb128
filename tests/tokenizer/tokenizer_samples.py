"""A tokenizer of each kind, with its own library to compare it with."""

import base64
import functools
import json
import shutil
from collections import namedtuple
from pathlib import Path

import pytest
import sentencepiece
import tiktoken
import tokenizers
from hypothesis import strategies as st
from support import REFERENCE, SMOL, TINY, slow

from jaxllama.tokenizer import load_tokenizer
from jaxllama.tokenizer.tiktoken_ranks import LLAMA3, LLAMA4

OLMO = REFERENCE / "olmo-tied"
# For templates that show no turn, which any other would be refused for.
NOTHING = [{"role": "user", "content": ""}]
HI = [{"role": "user", "content": "Hi"}]
CONVERSATION = [
    {"role": "system", "content": " Be brief. "},
    {"role": "user", "content": "\nWhat is 2+2? "},
    {"role": "assistant", "content": " Four 🦙\n"},
    {"role": "user", "content": "And  then?"},
]
SMALL = ["sentencepiece", "tiktoken", "byte_level", "byte_fallback"]
KINDS = [*SMALL, "llama2", "llama3", slow("llama4"), slow("smol")]

_FRAGMENTS = [" ", "   ", "\n", "\t", "the", " in", "'s", "123", "é", "🦙", "鸵", "\ufffd", "▁"]
texts = st.lists(st.sampled_from(_FRAGMENTS) | st.text(max_size=4), max_size=12).map("".join)

Sample = namedtuple("Sample", "folder tokenizer encode decode")


def published_template(licensed_data, model):
    """The path of the one template whose name holds `model`."""
    (path,) = (licensed_data / "templates").glob(f"*{model}*")
    return path


def write_json(folder, **files):
    for name, value in files.items():
        (folder / f"{name}.json").write_text(json.dumps(value))


def write_small(kind, folder):
    folder.mkdir(parents=True, exist_ok=True)
    if kind == "sentencepiece":
        shutil.copyfile(TINY / "tokenizer.model", folder / "tokenizer.model")
    elif kind == "byte_level":
        shutil.copyfile(OLMO / "tokenizer.json", folder / "tokenizer.json")
        write_json(folder, config={"eos_token_id": 499})
    elif kind in ("tiktoken", "llama4_like"):
        merged = [b"he", b"the", b" the", b"in", b"  ", b"\n\n", b"\xf0\x9f", b" \xf0\x9f", b"12"]
        first = b"\xc0\xc1\xf5" if kind == "llama4_like" else b""
        tokens = [bytes([byte]) for byte in dict.fromkeys([*first, *range(256)])] + merged
        lines = [b"%s %d\n" % (base64.b64encode(t), rank) for rank, t in enumerate(tokens)]
        (folder / "tokenizer.model").write_bytes(b"".join(lines))
    else:
        _llama2_style_json().save(str(folder / "tokenizer.json"))
        write_json(folder, tokenizer_config={"bos_token": "<s>", "eos_token": {"content": "</s>"}})
    return folder


def _llama2_style_json():
    from tokenizers import decoders, models, normalizers, processors

    specials = ["<unk>", "<s>", "</s>"]
    pieces = [*specials, *(f"<0x{b:02X}>" for b in range(256)), *"▁the", "he", "▁t", "▁the"]
    ids = {piece: i for i, piece in enumerate(pieces)}
    merges = [("h", "e"), ("▁", "t"), ("▁t", "he")]
    backend = tokenizers.Tokenizer(models.BPE(ids, merges, byte_fallback=True))
    backend.add_special_tokens(specials)
    backend.normalizer = normalizers.Sequence(
        [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
    )
    backend.decoder = decoders.Sequence(
        [
            decoders.Replace("▁", " "),
            decoders.ByteFallback(),
            decoders.Fuse(),
            decoders.Strip(" ", 1),
        ]
    )
    backend.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    return backend


@functools.cache
def smol_folder():
    from huggingface_hub import hf_hub_download

    names = ["tokenizer.json", "tokenizer_config.json", "config.json", "generation_config.json"]
    files = [Path(hf_hub_download(SMOL, name)) for name in names]
    return files[0].parent


_samples = {}


def sample(kind, request):
    """Made once per run, because the real tokenizers take a while to open."""
    if kind not in _samples:
        if kind in SMALL:
            folder = write_small(kind, request.getfixturevalue("tmp_path_factory").mktemp(kind))
        elif kind == "smol":
            folder = smol_folder()
        else:
            folder = request.getfixturevalue("licensed_data") / "tokenizers" / kind
        _samples[kind] = Sample(folder, load_tokenizer(folder), *_library(kind, folder))
    return _samples[kind]


def _library(kind, folder):
    if kind in ("sentencepiece", "llama2"):
        model = sentencepiece.SentencePieceProcessor(model_file=str(folder / "tokenizer.model"))
        return model.encode, model.decode
    if kind in ("tiktoken", "llama3", "llama4"):
        lines = map(bytes.split, (folder / "tokenizer.model").read_bytes().splitlines())
        ranks = {base64.b64decode(token): int(rank) for token, rank in lines}
        pattern = (LLAMA4 if kind == "llama4" else LLAMA3).pattern
        model = tiktoken.Encoding(kind, pat_str=pattern, mergeable_ranks=ranks, special_tokens={})
        return model.encode, lambda ids: model.decode([i for i in ids if i < len(ranks)])
    model = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    return lambda text: model.encode(text, add_special_tokens=False).ids, model.decode


@pytest.fixture(scope="module", params=KINDS)
def each(request):
    return sample(request.param, request)
