"""Llama 2's tokenizer files as they were uploaded in 2023, from any SentencePiece model."""

import functools
import json
import shutil
import tempfile
from pathlib import Path

from tokenizer_samples import write_json

from jaxllama.tokenizer import export_for_transformers, load_tokenizer

TEMPLATE = (
    "{% for m in messages %}{% if m.role == 'user' %}{{ bos_token }}[INST] {{ m.content }} [/INST]"
    "{% else %} {{ m.content }}{{ eos_token }}{% endif %}{% endfor %}"
)


@functools.cache
def _old_file(model):
    """The export of Meta's file has the old steps: a normalizer, and no pre-tokenizer."""
    with tempfile.TemporaryDirectory() as folder:
        export_for_transformers(load_tokenizer(model), folder)
        return (Path(folder) / "tokenizer.json").read_text("utf-8")


def publish(folder, model, files, normalized=False, added=(), **settings):
    """`files` has some of "model", "json", "config" and "map"; `added` are spellings."""
    folder.mkdir(parents=True, exist_ok=True)
    file = json.loads(_old_file(model))
    assert file["pre_tokenizer"] is None
    ids = dict(file["model"]["vocab"])
    for spelling in added:
        token = {"id": ids.setdefault(spelling, len(ids)), "content": spelling}
        file["added_tokens"].append(file["added_tokens"][0] | token | {"special": False})
    for token in file["added_tokens"]:
        token["normalized"] = normalized
    names = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}

    write_json(folder, config={"model_type": "llama", "bos_token_id": 1, "eos_token_id": 2})
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    if "model" in files:
        shutil.copyfile(model, folder / "tokenizer.model")
    if "json" in files:
        write_json(folder, tokenizer=file)
    if "map" in files:
        write_json(folder, special_tokens_map=names)
        write_json(folder, added_tokens={spelling: ids[spelling] for spelling in added})
    if "config" in files:
        config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True}
        if "map" not in files:
            listed = {token.pop("id"): token for token in file["added_tokens"]}
            config |= names | {"added_tokens_decoder": listed}
        write_json(folder, tokenizer_config=config | settings)
    return folder
