"""Downloads from the Hugging Face Hub the files that a model needs, and no others.

It lists the repository and fetches files one by one, because some mirrors answer nothing else.
A model that is already cached costs one request, and none offline.
"""

from collections.abc import Callable, Collection
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from jaxllama.checkpoint.config_file import GENERATION_CONFIG
from jaxllama.checkpoint.readers import (
    converted,
    detection,
    gptq_awq,
    huggingface,
    meta,
)
from jaxllama.errors import CheckpointError, Error
from jaxllama.tokenizer.settings import (
    MERGES_FILE,
    SETTINGS_FILE,
    TEMPLATE_FILE,
    TOOL_TEMPLATE_FILE,
    VOCAB_FILE,
)

_SMALL_FILES = (
    *detection.CONFIG_FILES,
    GENERATION_CONFIG,
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    TEMPLATE_FILE,
    SETTINGS_FILE,
    *gptq_awq.SIDE_FILES,
    TOOL_TEMPLATE_FILE,
)
_SECONDS_BEFORE_USING_CACHE = 5
_SECONDS_BEFORE_GIVING_UP = 60


def fetch(repo: str, revision: str | None, cache_dir: Path | None, weights: bool) -> Path:
    """The folder in the cache of one commit: the one that `revision` names as the call begins."""

    def cached(name: str, at: str | None = revision) -> Path | None:
        path = huggingface_hub.try_to_load_from_cache(repo, name, cache_dir, at)
        return Path(path) if isinstance(path, str) else None

    def download(name: str, at: str | None) -> Path:
        return Path(huggingface_hub.hf_hub_download(repo, name, revision=at, cache_dir=cache_dir))

    # Network faults come as the exceptions of whichever HTTP library the hub client is built on.
    try:
        config = next(filter(None, map(cached, detection.CONFIG_FILES)), None)
        try:
            if constants.HF_HUB_OFFLINE:
                raise errors.OfflineModeIsEnabled("HF_HUB_OFFLINE is set")
            timeout = _SECONDS_BEFORE_USING_CACHE if config else _SECONDS_BEFORE_GIVING_UP
            commit, names = _list_files(repo, revision, timeout)
        except Error:
            raise
        except Exception:
            if config and (not weights or _has_weights(config.parent)):
                return config.parent
            raise
        if config is None or config.parent.name != commit:
            # Only a download by the revision's name tells the cache its commit, for use offline.
            config = download(next(n for n in detection.CONFIG_FILES if n in names), revision)
        if config.parent.name != commit:  # the branch has moved since it was listed
            commit = config.parent.name
            _, names = _list_files(repo, commit, _SECONDS_BEFORE_GIVING_UP)
        return _download_model(names, lambda n: cached(n, commit) or download(n, commit), weights)
    except Error:
        raise
    except Exception as e:
        raise CheckpointError(_explain(e, repo, revision)) from e


def _list_files(repo: str, revision: str | None, timeout: float) -> tuple[str | None, list[str]]:
    """The commit that a revision names, and its files."""
    info = huggingface_hub.model_info(repo, revision=revision, timeout=timeout)
    names = [file.rfilename for file in info.siblings or ()]
    if not any(name in names for name in detection.CONFIG_FILES):
        raise detection.not_a_model(repo, names)
    return info.sha, names


def _download_model(names: Collection[str], download: Callable[[str], Path], weights: bool) -> Path:
    folder, *_ = [download(name).parent for name in _small_files(names)]
    if not weights:
        return folder
    # Each config is read first, so that an unsupported model is refused before a long download.
    reader = detection.reader_for(folder, names)
    if reader is meta:
        meta.read_config(folder, default_vocab_size=1)
        needed = [name for name in names if meta.SHARD.fullmatch(name) or name == "checklist.chk"]
    elif reader is converted:
        converted.read_config(folder)
        needed = [download(converted.MANIFEST).name, *converted.listed_files(folder)]
    else:
        huggingface.read_config(folder)
        needed = huggingface.find(names, download)
        if not huggingface.has_standard(names):
            huggingface.read_scheme(folder)
        # Last, because it marks a download that got as far as the weights.
        needed += [name for name in names if name == converted.MANIFEST]
    for name in needed:
        download(name)
    return folder


def _small_files(names: Collection[str]) -> list[str]:
    wanted = list(_SMALL_FILES)
    if huggingface.has_standard(names):
        # Mistral's repositories hold each model twice. Until the weights are there too, the other
        # copy's config would make the folder look like Meta's.
        wanted.remove("params.json")
    if "tokenizer.json" not in names and "tokenizer.model" not in names:
        wanted += [VOCAB_FILE, MERGES_FILE]
    return [name for name in wanted if name in names]


def _has_weights(folder: Path) -> bool:
    """Whether a download got as far as the weights. The reader names any shard that it lacks."""
    names = [path.name for path in folder.iterdir()]
    if converted.MANIFEST in names or meta.shard_paths(folder):
        return True
    return "config.json" in names and bool(huggingface.find(names, folder.joinpath))


def _explain(error: Exception, repo: str, revision: str | None) -> str:
    match error:
        case errors.GatedRepoError():
            return (
                f"{repo} is gated. Accept its licence at https://huggingface.co/{repo}, "
                "then run `hf auth login` or set HF_TOKEN."
            )
        case errors.RevisionNotFoundError():
            return f"{repo} has no revision {revision!r}. Pass a branch, tag or commit that it has."
        case errors.RepositoryNotFoundError() | errors.HFValidationError():
            return (
                f"{repo} is neither a folder here nor a model on the Hugging Face Hub. "
                "Check the spelling; for a private model, run `hf auth login` or set HF_TOKEN."
            )
        case errors.OfflineModeIsEnabled():
            return (
                f"{repo} is neither a folder here nor in the cache, and HF_HUB_OFFLINE is set. "
                "Unset it to download the model, or pass the right cache_dir."
            )
    cause = str(error).strip().partition("\n")[0] or type(error).__name__
    return (
        f"{repo} is not a folder here, and downloading it from the Hugging Face Hub failed "
        f"({cause}). Check the name, the network and the free disk space."
    )
