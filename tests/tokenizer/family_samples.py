"""Small tokenizer folders in the shape of Qwen's, OLMo 3's and Mistral's uploads."""

import functools
import json
import tempfile
from pathlib import Path

from published import publish
from support import TINY
from tokenizer_samples import write_json
from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
    trainers,
)

from jaxllama.tokenizer import load_tokenizer
from jaxllama.tokenizer.tiktoken_ranks import LLAMA3

CHATML = (
    "{{ '<tool_call><think>' ~ tools | tojson if tools }}{% for m in messages %}"
    "<|im_start|>{{ m.role }}\n{{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}"
    "<|im_end|>\n{% endfor %}<|im_start|>assistant\n"
)
OLMO3 = CHATML.replace("<tool_call><think>", "<function_calls><functions>")
MISTRAL = (
    "{{ bos_token }}{{ '[TOOL_CALLS] ' ~ tools | tojson if tools }}{% for m in messages %}"
    "{% if m.role == 'assistant' %} {{ m.content }}{{ m.tool_calls | tojson if m.tool_calls }}"
    "{{ eos_token }}{% else %}[INST] {{ m.content }}[/INST]{% endif %}{% endfor %}"
)
CONTROLS = ["[INST]", "[/INST]", "[TOOL_CALLS]"]
QWEN_PATTERN = LLAMA3.pattern.replace("{1,3}", "")


def _byte_level(pattern, first=()):
    """Trained on whole lines, so that some merges cross each place where a pattern splits."""
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = to_bytes = pre_tokenizers.ByteLevel(False, use_regex=False)
    trainer = trainers.BpeTrainer(
        vocab_size=300,
        initial_alphabet=to_bytes.alphabet(),
        special_tokens=list(first),
        show_progress=False,
    )
    backend.train_from_iterator(["the end", "12345", "café", "I'M here .\n\n", "[INST]"], trainer)
    split = pre_tokenizers.Split(Regex(pattern), "isolated")
    backend.pre_tokenizer = pre_tokenizers.Sequence([split, to_bytes])
    backend.decoder = decoders.ByteLevel()
    return backend


def _add(backend, special, plain=()):
    backend.add_special_tokens(special)
    backend.add_tokens([AddedToken(spelling, normalized=False) for spelling in plain])
    return map(backend.token_to_id, special)


def _write(folder, backend, model_type, ids, **settings):
    file = json.loads(backend.to_str())
    listed = {token["id"]: token.copy() for token in file["added_tokens"]}
    for token in listed.values():
        del token["id"]
    write_json(
        folder,
        tokenizer=file,
        tokenizer_config={"added_tokens_decoder": listed, **settings},
        config={"model_type": model_type, "vocab_size": 384, **ids},
        generation_config=ids,
    )


def qwen(folder, model_type, own_steps=True, has_json=True):
    backend = _byte_level(QWEN_PATTERN if own_steps else LLAMA3.pattern)
    backend.normalizer = normalizers.NFC() if own_steps else None
    backend.post_processor = processors.ByteLevel(trim_offsets=False)
    plain = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
    text, _, turn = _add(backend, ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], plain)
    _write(
        folder,
        backend,
        model_type,
        {"bos_token_id": text, "eos_token_id": [turn, text]},
        tokenizer_class="Qwen2Tokenizer",
        add_bos_token=False,
        add_prefix_space=False,
        bos_token=None,
        eos_token="<|im_end|>",
        pad_token="<|endoftext|>",
        unk_token=None,
        additional_special_tokens=["<|im_start|>", "<|im_end|>"],
        chat_template=CHATML,
    )
    backend.model.save(str(folder))
    if not has_json:
        (folder / "tokenizer.json").unlink()


def distilled_qwen(folder):
    """As DeepSeek's: Llama's class, a BOS, and none of the tokens that Qwen's class expects."""
    backend = _byte_level(QWEN_PATTERN)
    backend.normalizer = normalizers.NFC()
    bos, eos = _add(backend, ["<begin>", "<end>"], ["<|im_start|>", "<|im_end|>", "<think>"])
    backend.post_processor = processors.TemplateProcessing("<begin> $A", None, [("<begin>", bos)])
    _write(
        folder,
        backend,
        "qwen2",
        {"bos_token_id": bos, "eos_token_id": eos},
        tokenizer_class="LlamaTokenizerFast",
        add_bos_token=True,
        legacy=True,
        bos_token="<begin>",
        eos_token="<end>",
        pad_token="<end>",
        unk_token=None,
        chat_template="{{ bos_token }}" + CHATML,
    )


def olmo3(folder):
    backend = _byte_level(LLAMA3.pattern)
    plain = ["<functions>", "<function_calls>", "</function_calls>"]
    text, _, turn = _add(backend, ["<|endoftext|>", "<|im_start|>", "<|im_end|>"], plain)
    names = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
    ids = {"eos_token_id": [turn, text]}
    _write(folder, backend, "olmo3", ids, tokenizer_class="GPT2Tokenizer", **names)
    (folder / "chat_template.jinja").write_text(OLMO3)


def nemo(folder, model_type):
    backend = _byte_level(QWEN_PATTERN, ["<unk>", "<s>", "</s>", *CONTROLS])
    backend.model.ignore_merges = True
    backend.post_processor = processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    _write(
        folder,
        backend,
        model_type,
        {"bos_token_id": 1, "eos_token_id": 2},
        tokenizer_class="PreTrainedTokenizerFast",
        add_bos_token=True,
        bos_token="<s>",
        eos_token="</s>",
        chat_template=MISTRAL,
    )
    # Mistral's own copy of the model, which lies beside transformers'.
    write_json(folder, tekken={"config": {}, "vocab": []}, params={"hidden_dim": 64})
    for name in ("consolidated.safetensors", "tokenizer.model.v3"):
        (folder / name).touch()


@functools.cache
def with_controls():
    """A SentencePiece model that has Mistral's control tokens, as ids 512 to 514."""
    proto = load_tokenizer(TINY).vocabulary.parsed()
    for spelling in CONTROLS:
        proto.pieces.add(piece=spelling, type="CONTROL")
    return proto.SerializeToString()


def mistral(folder, steps, legacy, model_type="mistral"):
    """`steps` are those of the tokenizer.json: "2023", "2024", or None for no such file."""
    with tempfile.TemporaryDirectory() as name:
        (model := Path(name) / "tokenizer.model").write_bytes(with_controls())
        publish(folder, model, ("model", "json", "config"), added=CONTROLS, legacy=legacy)
    file, config = (
        json.loads((folder / f"{name}.json").read_text())
        for name in ("tokenizer", "tokenizer_config")
    )
    for token in (*file["added_tokens"], *config["added_tokens_decoder"].values()):
        token["special"] = True
    ids = file["model"]["vocab"]
    file["added_tokens"] = [token | {"id": ids[token["content"]]} for token in file["added_tokens"]]
    if steps == "2024":
        first = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
        file |= {"normalizer": None, "pre_tokenizer": json.loads(first.__getstate__())}
    ends = {"bos_token_id": 1, "eos_token_id": 2}
    write_json(
        folder, tokenizer=file, tokenizer_config=config, config={"model_type": model_type, **ends}
    )
    (folder / "chat_template.jinja").write_text(MISTRAL)
    if steps is None:
        (folder / "tokenizer.json").unlink()
