"""`score`, `logits`, `hidden_states` and `activations`: what a model makes of given prompts."""

import contextlib
import dataclasses
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxllama.distributed import hosts
from jaxllama.engine.programs import Computation, Snapshot
from jaxllama.engine.request import Request
from jaxllama.errors import NumericalError, PromptError, SettingError, error_context
from jaxllama.frontend.forward import Values, check_causal, site_values
from jaxllama.frontend.input_processor import own_options
from jaxllama.frontend.llm_engine import LLMEngine, with_hook_params
from jaxllama.frontend.outputs import Score
from jaxllama.hooks.activation_hooks import CallLengths
from jaxllama.hooks.sites import NORM, checked_sites, stream_sites
from jaxllama.lora.slots import NamedAdapter
from jaxllama.model import Transformer
from jaxllama.model.batched_lora import NO_ADAPTER, LoraArrays
from jaxllama.sampling.sampler import top_logprobs_size
from jaxllama.utils.arithmetic import round_up
from jaxllama.utils.checks import check_flag, checked_integer

Tag = TypeVar("Tag")

LOGIT_ROWS = 128  # at a time: all of a long prompt's logits would take gigabytes
FEW_LOGIT_ROWS = 16  # at a time, where the above would add over an eighth to a call's results


class PassSettings(NamedTuple):
    """The options of `generate` that a call which samples nothing takes too."""

    hooks: Any
    progress: bool
    adapter_name: str | None = None


class CheckedPrompts:
    """A call's prompts as checked ids, with its hooks, its adapters and the weights as they are."""

    def __init__(
        self,
        engine: LLMEngine,
        prompts: Sequence[Any],
        settings: PassSettings,
        continuations: Sequence[Any] | None = None,
        differentiated: bool = False,
    ) -> None:
        check_flag("progress", settings.progress)
        self._engine, self._progress, inputs = engine, settings.progress, engine.input_processor
        self.ids: list[list[int]] = []
        self.first_scored: list[int] = []
        for index, prompt in enumerate(prompts):
            ending = None if continuations is None else continuations[index]
            with error_context(index=index if len(prompts) > 1 else None):
                inputs.check_size([prompt, ending])
                ids, first = inputs.join(prompt, ending)
                # A continuation's last token is scored but never fed, so it takes no room.
                inputs.check_length(ids, spare=0 if ending is None else -1)
            self.ids.append(ids)
            self.first_scored.append(first)
        names = [own_options(p).get("adapter_name", settings.adapter_name) for p in prompts]
        hosts.agree(prompts=(self.ids, self.first_scored), adapter_name=names)
        self.snapshot, lengths = engine.programs.snapshot(), list(map(len, self.ids))
        call_lengths = CallLengths(lengths, max(lengths, default=0), True, differentiated)
        self.hooks = engine.trace_hooks(settings.hooks, call_lengths, self.snapshot)
        requests = [Request(index=i, prompt=ids, end=len(ids)) for i, ids in enumerate(self.ids)]
        adapters = engine.adapters
        adapters.check_name(settings.adapter_name)
        requests = adapters.assign(requests, names, self.snapshot)
        self.requests = with_hook_params(requests, self.hooks)
        check_causal(engine, self.snapshot)

    def values(
        self, sites: tuple[str, ...], end: int | None = None
    ) -> contextlib.closing[Generator[tuple[int, Values], None, None]]:
        """Each prompt's index and its values at `sites` up to `end`, in any order."""

        def counted() -> Generator[tuple[int, Values], None, None]:
            engine, fed = self._engine, self.requests
            if end is not None:
                fed = [dataclasses.replace(r, prompt=r.prompt[:end]) for r in fed]
            with engine.progress_bar(self._progress, len(fed), "prompt") as advance:
                advance(sum(not request.prompt for request in fed))
                for found in site_values(engine, self.snapshot, fed, self.hooks, sites):
                    advance(1)
                    yield found

        return contextlib.closing(counted())

    def logits(
        self,
        positions: Iterable[tuple[tuple[int, int], np.ndarray, int]],
        size: int,
        top: int | None,
    ) -> Iterator[tuple[Sequence[tuple[int, int]], Any]]:
        """`compute_logits` with each prompt's adapter. A tag is a prompt's index and a position."""
        by_adapter = itertools.groupby(positions, lambda each: self.requests[each[0][0]].adapter)
        for adapter, own in by_adapter:
            yield from compute_logits(self._engine, self.snapshot, own, size, top, adapter)


def wanted_sites(engine: LLMEngine, given: Any) -> tuple[str, ...]:
    if not (sites := checked_sites(given, engine.programs.snapshot().site_shapes)):
        raise SettingError("Name at least one site, such as 'blocks.0'.")
    hosts.agree(sites=sites)
    return sites


def activations(
    engine: LLMEngine, prompts: Sequence[Any], sites: Any, settings: PassSettings
) -> list[Values]:
    sites = wanted_sites(engine, sites)
    with CheckedPrompts(engine, prompts, settings).values(sites) as found:
        by_index = {i: {site: values[site] for site in sites} for i, values in found}
    return [by_index[i] for i in range(len(prompts))]


def hidden_states(
    engine: LLMEngine, prompts: Sequence[Any], settings: PassSettings
) -> list[np.ndarray]:
    sites = stream_sites(engine.programs.model.n_layers)
    with CheckedPrompts(engine, prompts, settings).values(sites) as found:
        by_index = {i: np.stack([values[site] for site in sites]) for i, values in found}
    return [by_index[i] for i in range(len(prompts))]


def logits(engine: LLMEngine, prompts: Sequence[Any], settings: PassSettings) -> list[np.ndarray]:
    call = CheckedPrompts(engine, prompts, settings)
    vocab_size = engine.input_processor.config.vocab_size
    results = [np.empty((len(ids), vocab_size), np.float32) for ids in call.ids]
    # Each block reads the whole output matrix, and is held beside the results.
    size = LOGIT_ROWS if sum(map(len, call.ids)) >= 8 * LOGIT_ROWS else FEW_LOGIT_ROWS
    with call.values((NORM,)) as found:
        positions = (
            ((i, at), state, 0) for i, values in found for at, state in enumerate(values[NORM])
        )
        for places, block in call.logits(positions, size, None):
            for (i, at), row in zip(places, np.asarray(block), strict=False):
                results[i][at] = row
            del block, row  # before the next is made
    return results


def score(
    engine: LLMEngine,
    prompts: Sequence[Any],
    continuations: Sequence[Any],
    top_logprobs: int,
    settings: PassSettings,
) -> list[Score]:
    """Scores each continuation after its prompt, or where it is None the prompt itself."""
    top_logprobs = checked_integer("top_logprobs", top_logprobs, 0)
    hosts.agree(top_logprobs=top_logprobs)
    if len(prompts) != len(continuations):
        raise PromptError(
            f"There are {len(prompts)} prompts and {len(continuations)} continuations. "
            "Give one each."
        )
    call = CheckedPrompts(engine, prompts, settings, continuations)
    top = top_logprobs and top_logprobs_size(top_logprobs, engine.input_processor.config.vocab_size)
    logprobs: list[list[float]] = [[] for _ in prompts]
    tops: list[list[dict[int, float]]] = [[] for _ in prompts]
    is_greedy = [True] * len(prompts)
    # The last token decides nothing, unless a hook sees the whole prompt, as it does in `logits`.
    with call.values((NORM,), end=None if call.hooks.for_length else -1) as found:
        # Each state is a copy, because a view would keep all the states of its prompt.
        positions = (
            ((i, at), values[NORM][at - 1].copy(), call.ids[i][at])
            for i, values in found
            for at in range(call.first_scored[i], len(call.ids[i]))
        )
        for owners, block in call.logits(positions, LOGIT_ROWS, top):
            columns = (np.asarray(part).tolist() for part in block)
            for (i, _), value, is_best, top_values, top_ids in zip(owners, *columns, strict=False):
                if np.isnan(value):
                    raise NumericalError(
                        f"The logits for prompt {i} are NaN or infinite. Load the model in a wider "
                        "dtype, and check any changed weights or hooks."
                    )
                logprobs[i].append(value)
                is_greedy[i] &= is_best
                if top:
                    tops[i].append(dict(zip(top_ids[:top_logprobs], top_values, strict=False)))
    return [
        Score(
            tokens=ids[call.first_scored[i] :],
            logprobs=logprobs[i],
            total=float(sum(logprobs[i])),
            is_greedy=is_greedy[i],
            top_logprobs=tops[i] if top else None,
        )
        for i, ids in enumerate(call.ids)
    ]


def compute_logits(
    engine: LLMEngine,
    snapshot: Snapshot,
    positions: Iterable[tuple[Tag, np.ndarray, int]],
    size: int,
    top: int | None = None,
    adapter: NamedAdapter | None = None,
) -> Iterator[tuple[Sequence[Tag], Any]]:
    """Runs the output matrix over blocks of `size` positions, which may be from many prompts.

    Args:
        positions: for each, a tag, the last norm's output and the token that is to be scored.
        top: None gives the logits. A number gives `_logprobs` with that many of the best tokens.
        adapter: that of all the positions.

    Yields:
        Each block's tags, and its results on the devices, which end with padding.
    """
    size, positions = round_up(size, engine.shapes.scheduler.replicas), iter(positions)
    loras = adapter.slots.layout if adapter else None
    while block := list(itertools.islice(positions, size)):
        tags, states, targets = zip(*block, strict=True)
        padding = size - len(block)
        x = np.pad(np.stack(states), ((0, padding), (0, 0)))
        adapter_ids = np.full(size, adapter.id if adapter else NO_ADAPTER, np.int32)
        inputs = x, np.pad(np.array(targets, np.int32), (0, padding)), adapter_ids
        computation = Computation(
            _output_head, None, inputs, {"top": top}, head_only=True, loras=loras
        )
        yield tags, engine.run(snapshot, computation, adapter)[1]


def _output_head(
    model: Transformer,
    state: None,
    x: Float[Array, "positions dim"],
    targets: Int[Array, " positions"],
    adapter_ids: Int[Array, " positions"],
    *,
    top: int | None,
    loras: LoraArrays | None = None,
) -> tuple[None, Any]:
    logits = model.compute_logits(x, loras and loras.select(adapter_ids))
    return None, logits if top is None else _logprobs(model, logits, targets, top)


def _logprobs(model: Transformer, logits: Array, targets: Array, top: int) -> tuple[Array, ...]:
    """The targets' log-probabilities, whether each is the best, and the `top` values and ids."""
    rows = jnp.arange(len(targets))
    is_best = logits[rows, targets] >= logits.max(-1)
    if not top:
        chosen = model.backend.logprobs_of(logits, targets)
        return chosen, is_best, *jnp.zeros((2, len(targets), 0))
    # From one array, because clients tell a greedy token by its equality with the best value.
    logprobs = model.backend.log_softmax(logits)
    return logprobs[rows, targets], is_best, *model.backend.top_k(logprobs, top)
