"""Downloads from the Hugging Face Hub the files that a model needs, and no others.

It lists the repository and fetches files one by one, because some mirrors answer nothing else.
A model that is already cached costs one request, and none offline.
"""

import contextlib
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants, errors

from jaxllama.checkpoint.readers import find_config_file, find_reader, match_reader
from jaxllama.checkpoint.readers.base import not_a_model
from jaxllama.errors import CheckpointError, Error

_SECONDS_BEFORE_USING_CACHE = 5
_SECONDS_BEFORE_GIVING_UP = 60


def fetch(repo: str, revision: str | None, cache_dir: Path | None, weights: bool) -> Path:
    """The folder in the cache of one commit: the one that `revision` names as the call begins."""
    try:
        return _fetch(repo, revision, cache_dir, weights)
    except Error:
        raise
    # Network faults come as the exceptions of whichever HTTP library the hub client is built on.
    except Exception as e:
        raise CheckpointError(_explain(e, repo, revision)) from e


def _fetch(repo: str, revision: str | None, cache_dir: Path | None, weights: bool) -> Path:
    def download(name: str, at: str | None) -> Path:
        return Path(huggingface_hub.hf_hub_download(repo, name, revision=at, cache_dir=cache_dir))

    cached = _cached_snapshot(repo, revision or "main", cache_dir)
    is_usable = _is_usable(cached, weights)
    try:
        timeout = _SECONDS_BEFORE_USING_CACHE if is_usable else _SECONDS_BEFORE_GIVING_UP
        commit, names = _list_files(repo, revision, timeout)
    except Exception:
        if is_usable:
            return cached
        if reader := find_reader(cached):
            reader.read_config()  # an unsupported model is refused as such, not as a lost download
        raise
    if (config_file := find_config_file(names)) is None:
        raise not_a_model(repo, names)
    folder = cached
    if cached.name != commit or not cached.is_dir():
        # Only a download by the revision's name tells the cache its commit, for use offline.
        folder = download(config_file, revision).parent
    if folder.name != commit:  # the branch has moved since it was listed
        _, names = _list_files(repo, folder.name, _SECONDS_BEFORE_GIVING_UP)

    def fetch_file(name: str) -> Path:
        return folder / name if (folder / name).is_file() else download(name, folder.name)

    if (reader := match_reader(folder, names, fetch_file)) is None:
        raise not_a_model(repo, names)
    for name in filter(None, (reader.config_file(names), *reader.metadata_files())):
        fetch_file(name)
    for name in reader.weight_files() if weights else ():
        fetch_file(name)
    return folder


def _list_files(repo: str, revision: str | None, timeout: float) -> tuple[str | None, list[str]]:
    """The commit that a revision names, and its files."""
    if constants.HF_HUB_OFFLINE:
        raise errors.OfflineModeIsEnabled("HF_HUB_OFFLINE is set")
    info = huggingface_hub.model_info(repo, revision=revision, timeout=timeout)
    return info.sha, [file.rfilename for file in info.siblings or ()]


def _cached_snapshot(repo: str, revision: str, cache_dir: Path | None) -> Path:
    """The folder, which may not exist. The hub client looks up only files of a known name."""
    root = Path(cache_dir or constants.HF_HUB_CACHE) / f"models--{repo.replace('/', '--')}"
    ref = root / "refs" / revision
    return root / "snapshots" / (ref.read_text().strip() if ref.is_file() else revision)


def _is_usable(snapshot: Path, weights: bool) -> bool:
    """Whether an earlier download got far enough to do without the network."""
    with contextlib.suppress(CheckpointError):
        if reader := find_reader(snapshot):
            files = reader.weight_files() if weights else None
            return files is None or (bool(files) and all((snapshot / n).exists() for n in files))
    return False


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
