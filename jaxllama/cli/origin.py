"""What made a result: all that must stay the same for a run to be continued.

The mesh, the batch, the cache's size and a draft model are left out. They change only the rounding.
"""

import dataclasses
import hashlib
import json
from typing import TYPE_CHECKING, Any

import numpy as np

from jaxllama.distributed import hosts
from jaxllama.engine.request import Request
from jaxllama.sampling.options import CONSTRAINT_OPTIONS, PROMPT_OPTIONS, Options
from jaxllama.superposed.ngrams import store
from jaxllama.superposed.options import SuperposedOptions

if TYPE_CHECKING:
    from jaxllama.loading import Prepared

_DIGESTED = (*CONSTRAINT_OPTIONS, "logit_bias", "tools", "template_args")  # since they may be long


@dataclasses.dataclass(frozen=True)
class Origin:
    shared: dict[str, Any]  # by all the results of a run
    own_options: tuple[str, ...]  # those that may differ by prompt
    in_version_1: dict[str, Any]  # the digests that such lines have, which are of samples
    ignored_keys: dict[str, str]  # of the config, by the `model` that such a line then has
    ignored_window: int | None  # up to which `sliding_window` changes nothing

    def of(self, request: Request) -> dict[str, Any]:
        """As it reads back from JSON."""
        context = request.end if request.cut_by_context else None  # else it changes nothing
        return self.shared | _values(request.options, self.own_options) | {"max_seq_len": context}

    def difference(self, stored: dict[str, Any], request: Request) -> str | None:
        # A file from before an option existed was made with its default.
        stored, ours = _DEFAULTS | stored, _DEFAULTS | self.of(request)
        stored |= {n: ours[n] for n, old in self.in_version_1.items() if stored.get(n) == old}
        if key := self.ignored_keys.get(str(stored.get("model"))):
            if key != "sliding_window" or request.end > (self.ignored_window or 0):
                return (
                    f"was made without the config's {key}, which older releases ignored. Remove "
                    "that key to go on without it"
                )
            stored["model"] = ours["model"]
        for name in (*self.shared, *ours, *stored):
            if stored.get(name) != ours.get(name):
                was, now = (json.dumps(values.get(name)) for values in (stored, ours))
                return f"differs in {name}: it has {was:.80}, and this run {now:.80}"
        return None


def origin_of(prepared: "Prepared", options: Options | SuperposedOptions, rounded: bool) -> Origin:
    """`rounded` says that the weights are quantised as they load."""
    from jaxllama.checkpoint import format_name
    from jaxllama.checkpoint.legacy import ignored_window

    tokenizer = prepared.input_processor.tokenizer
    model, sampled, ignored = hosts.from_first(lambda: _model(prepared, rounded))
    older, window = {"model": sampled}, ignored_window(prepared.weights.config)
    shared: dict[str, Any] = {
        "quantize": format_name(prepared.weights.formats),
        "dtype": prepared.backend.dtype.name,
        "model": model,
        "tokenizer": f"#{store.fingerprint(tokenizer)[:12]}" if tokenizer else None,
        "eos_ids": sorted(prepared.input_processor.eos_ids),
        "adapter": prepared.adapter.digest() if prepared.adapter else None,
    }
    if prepared.backend.int8_cache:
        shared["cache_dtype"] = "int8"
    if prepared.backend.reproducible:
        shared["reproducible"] = True
    if isinstance(options, Options):
        return Origin(shared, PROMPT_OPTIONS, older, ignored, window)
    ngrams = None
    if options.ngrams:
        index = store.index_for(options.ngrams, tokenizer)
        counts = str(options.ngrams).encode() + index.starts.tobytes()  # of each token
        digest = hashlib.blake2b(counts + index.followers[-1024:].tobytes(), digest_size=6)
        ngrams, older["ngrams"] = f"#{index.checksum}", f"#{digest.hexdigest()}"
    shared |= {"ngrams": ngrams, "smoothing": options.mode}
    shared |= _values(options, ("n_drafts", "n_token_sample", "alpha", "penalty"))
    return Origin(shared, ("max_gen_len", "temperature"), older, ignored, window)


def _model(prepared: "Prepared", rounded: bool) -> tuple[str, str, dict[str, str]]:
    """Its fingerprint, what version 1 has in its place, and `Origin.ignored_keys`."""
    from jaxllama.checkpoint import open_checkpoint
    from jaxllama.checkpoint.fingerprint import fingerprint, sample
    from jaxllama.checkpoint.legacy import older_readings

    config, stored, dtype = prepared.weights.config, prepared.weights.stored, prepared.backend.dtype
    if stored is None:
        return f"random {fingerprint(config, (), dtype)}", f"random {sample(config, {})}", {}
    if rounded:  # rounding is slow, and its ties fall differently on other processors
        stored, dtype = open_checkpoint(stored.path), np.dtype(np.float32)
    config, tensors = stored.config, stored.tensors
    # Of two keys that give one config, the earlier is the one that counts.
    ignored = {sample(old, tensors): key for key, old in reversed(list(older_readings(config)))}
    return fingerprint(config, tensors.items(), dtype), sample(config, tensors), ignored


def _values(options: Any, names: tuple[str, ...]) -> dict[str, Any]:
    values = {name: getattr(options, name) for name in names}
    return {name: _as_stored(name, value) for name, value in values.items()}


def _as_stored(name: str, value: Any) -> Any:
    if name in _DIGESTED and value is not None:
        return f"#{hashlib.blake2b(json.dumps(value).encode(), digest_size=6).hexdigest()}"
    return list(value) if isinstance(value, tuple) else value


_DEFAULTS = _values(Options(), PROMPT_OPTIONS)
