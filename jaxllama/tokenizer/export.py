"""Writes any tokenizer as the tokenizer.json and settings that transformers reads."""

import dataclasses
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jaxllama.errors import TokenizerError
from jaxllama.tokenizer.hf_settings import has_qwens_steps, metaspace, sentencepiece_decoder
from jaxllama.tokenizer.sentencepiece_model import SentencePieceModel
from jaxllama.tokenizer.settings import (
    AddedToken,
    TokenizerSettings,
    prepare_folder,
    write_template_file,
)
from jaxllama.tokenizer.tiktoken_ranks import TiktokenRanks
from jaxllama.tokenizer.tokenizer import Tokenizer
from jaxllama.tokenizer.tokenizer_json import BYTE_LETTERS, TokenizerJson
from jaxllama.utils.files import PathLike, as_path, write_json
from jaxllama.utils.text import any_of

if TYPE_CHECKING:
    import tokenizers


def export_for_transformers(
    tokenizer: Tokenizer, folder: PathLike, model_type: str | None = None
) -> None:
    """Writes tokenizer.json, tokenizer_config.json and the chat template.

    These name one end token. The caller lists all of `eos_ids` in generation_config.json.
    `model_type` is that of the config.json which will lie beside them.
    """
    import tokenizers

    vocabulary, settings = tokenizer.vocabulary, tokenizer.settings
    added = {
        token.id: token
        for token in (*vocabulary.control_tokens(), *vocabulary.added.by_id.values())
    }
    if isinstance(vocabulary, SentencePieceModel):
        # Normalising an added token would put the leading space into it.
        added = {i: dataclasses.replace(token, normalized=False) for i, token in added.items()}
        backend = _from_sentencepiece(vocabulary, settings, added)
    elif isinstance(vocabulary, TiktokenRanks):
        backend = _from_tiktoken(vocabulary, added)
    else:
        assert isinstance(vocabulary, TokenizerJson)
        backend = tokenizers.Tokenizer.from_str(vocabulary.backend.to_str())
    backend.add_tokens([tokenizers.AddedToken(t.content, **t.flags()) for t in added.values()])

    # transformers would give a new id, outside the embedding, to a name that is not a token.
    named = {k: v for k, v in settings.named_tokens.items() if backend.token_to_id(v) is not None}
    ends = {"bos_token": settings.bos_id, "eos_token": next(iter(settings.eos_ids), None)}
    specials = backend.get_added_tokens_decoder()
    for name, token in ends.items():
        # Naming an ordinary token here would make it special, and change how text is split.
        if token in specials:
            named.setdefault(name, specials[token].content)
    backend.post_processor = _post_processor(backend, settings)
    if model_type == "qwen2" and not has_qwens_steps(backend):
        warnings.warn(
            f"{vocabulary.path} does not split text as Qwen's tokenizer does, but AutoTokenizer "
            "does so for any qwen2 model, and will give other ids. Open the exported tokenizer "
            "with PreTrainedTokenizerFast.",
            stacklevel=2,
        )

    folder = as_path(folder)
    prepare_folder(folder)
    (folder / "tokenizer.json").write_bytes(backend.to_str().encode())
    config: dict[str, Any] = {
        # The classes named after models rebuild the pipeline in their own way; this one keeps it.
        "tokenizer_class": "PreTrainedTokenizerFast",
        "model_input_names": ["input_ids", "attention_mask"],
        "clean_up_tokenization_spaces": False,
        **({"bos_token": None} if settings.bos_id is None else {}),
        # For qwen2 even this class is ignored, and Qwen's would add a token for each missing name.
        **dict.fromkeys(("eos_token", "unk_token", "pad_token")),
        **named,
    }
    template = tokenizer.chat_template
    if template is None or settings.tool_template is None:
        write_template_file(template, folder)
    else:  # the form that needs no subfolder, since an adapter's files are replaced one by one
        both = {"default": template, "tool_use": settings.tool_template}
        config["chat_template"] = [{"name": name, "template": text} for name, text in both.items()]
    write_json(folder / "tokenizer_config.json", config)


def _post_processor(backend: "tokenizers.Tokenizer", settings: TokenizerSettings) -> Any:
    from tokenizers.processors import TemplateProcessing

    if not settings.add_bos or settings.bos_id is None:
        return TemplateProcessing(single="$A", pair="$A $B:1")
    content = backend.id_to_token(settings.bos_id)
    return TemplateProcessing(
        single="BOS $A",
        pair="BOS $A BOS:1 $B:1",
        special_tokens=[{"id": "BOS", "ids": [settings.bos_id], "tokens": [content]}],
    )


def _splits(piece: str, known: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    """The pairs of tokens that merge into `piece`, those with a longer left part first."""
    for cut in range(len(piece) - 1, 0, -1):
        if piece[:cut] in known and piece[cut:] in known:
            yield piece[:cut], piece[cut:]


def _with_added(pieces: Sequence[str], added: Mapping[int, AddedToken]) -> dict[str, int]:
    """Added tokens go in the vocabulary too, which is the only way to fix their ids."""
    contents = dict(enumerate(pieces)) | {i: token.content for i, token in added.items()}
    return {content: i for i, content in contents.items()}


def _from_tiktoken(ranks: TiktokenRanks, added: Mapping[int, AddedToken]) -> "tokenizers.Tokenizer":
    from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

    pieces = [token.decode("latin-1").translate(BYTE_LETTERS) for token in ranks.tokens]
    ids = _with_added(pieces, added)
    merges = [pair for piece in pieces if piece in ids for pair in _splits(piece, ids)]
    # tiktoken takes a word that is a token as it is, even if no merges lead to it.
    backend = Tokenizer(models.BPE(ids, merges, ignore_merges=True))
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(ranks.release.pattern), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    return backend


def _from_sentencepiece(
    vocabulary: SentencePieceModel, settings: TokenizerSettings, added: Mapping[int, AddedToken]
) -> "tokenizers.Tokenizer":
    from tokenizers import Regex, Tokenizer, models, normalizers, pre_tokenizers

    proto = _exportable_proto(vocabulary)
    pieces = list(proto.pieces)
    ids = _with_added([piece.piece for piece in pieces], added)
    ordinary = [p for p in pieces if p.type == p.NORMAL and p.piece in ids]
    scores = {piece.piece: piece.score for piece in ordinary}
    merges = [pair for piece in scores for pair in _splits(piece, scores)]
    # Llama's runs of spaces share one score, and SentencePiece grows the leftmost run first.
    merges.sort(key=lambda pair: (-scores[pair[0] + pair[1]], -len(pair[0])))
    symbols = [p.piece for p in pieces if p.type == p.USER_DEFINED and p.piece in ids]
    unknown = next(text for text, i in ids.items() if i == proto.trainer_spec.unk_id)
    backend = Tokenizer(
        models.BPE(
            ids,
            merges,
            unk_token=unknown,
            fuse_unk=True,
            byte_fallback=proto.trainer_spec.byte_fallback,
            ignore_merges=bool(symbols),
        )
    )

    prefix = settings.space_prefix if proto.normalizer_spec.add_dummy_prefix else "never"
    steps: list[Any] = []
    if prefix == "always":
        # Metaspace would not put the space before a text that already starts with one.
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")]
        )
    else:
        steps.append(metaspace(prefix))
    if symbols:
        steps.append(pre_tokenizers.Split(Regex(any_of(symbols).pattern), "isolated"))
    if steps:
        backend.pre_tokenizer = pre_tokenizers.Sequence(steps)
    backend.decoder = sentencepiece_decoder(prefix)
    return backend


def _exportable_proto(vocabulary: SentencePieceModel) -> Any:
    proto = vocabulary.parsed()
    trainer, normalizer = proto.trainer_spec, proto.normalizer_spec
    unsupported = {
        "a model_type other than BPE": trainer.model_type != trainer.BPE,
        "treat_whitespace_as_suffix": trainer.treat_whitespace_as_suffix,
        f"the normalization rule {normalizer.name}": normalizer.precompiled_charsmap,
        "remove_extra_whitespaces": normalizer.remove_extra_whitespaces,
    }
    for setting, is_used in unsupported.items():
        if is_used:
            raise TokenizerError(
                f"{vocabulary.path} uses {setting}, which cannot be exported with the same ids. "
                "Give the model's tokenizer.json as --tokenizer_path."
            )
    return proto
