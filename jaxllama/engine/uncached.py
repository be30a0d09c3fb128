"""`use_cache=False`: every token comes from a pass over its whole row, as a check on the cache."""

import time
from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Array, Int

from jaxllama.engine.input_batch import PADDING
from jaxllama.engine.model_runner import Recipe
from jaxllama.engine.programs import Computation
from jaxllama.engine.request import Request
from jaxllama.engine.step import Captured
from jaxllama.engine.turns import Turns
from jaxllama.frontend.input_processor import InputProcessor
from jaxllama.frontend.output_processor import OutputProcessor, Samples
from jaxllama.frontend.outputs import Chunk
from jaxllama.hooks.traced_hooks import Bound, Params, changes
from jaxllama.model import Transformer
from jaxllama.model.sites import NORM
from jaxllama.sampling.adjustments import Adjustments
from jaxllama.sampling.sampler import Histories, Rules, Sampled, Sampling, Settings, choose
from jaxllama.sampling.speculation import Guessing
from jaxllama.structured.matcher import Matcher


def generate(
    turns: Turns, requests: Sequence[Request], recipe: Recipe, reader: InputProcessor
) -> Iterator[Chunk]:
    """One row after another. Only the first replica counts."""
    replicas, hooks = turns.capacity.replicas, recipe.hooks
    static = {"rules": recipe.rules, "capture": recipe.capture}

    def computation(
        tokens: list[int], request: Request, matcher: Matcher | None = None
    ) -> Computation:
        width = hooks.width(len(tokens))
        padded = np.full((replicas, width), PADDING, np.int32)
        padded[:, : len(tokens)] = tokens
        params = hooks.pack([[request.index]] * replicas, 1)
        sampling = Sampling.of([(request.options, request.seed)] * replicas)
        adjustments, lines = Adjustments.zeros(replicas, reader.config.vocab_size), slice(0, 1)
        adjustments.set(lines, request.options, len(request.prompt), request.end_ids)
        if matcher:
            matcher.fill_bitmask(adjustments.constrain(lines)[0])
        inputs = padded, params, Settings(sampling, adjustments)
        return Computation(_next_token, None, inputs, static, hooks=hooks.for_width(width))

    # Where each length has a program of its own, few may ever be reached.
    lengths = (n for r in requests for n in range(len(r.prompt), r.end) if not hooks.for_length)
    examples = [computation([0] * n, requests[0]) for n in sorted(set(map(hooks.width, lengths)))]
    compile_s = sum(each.compile_s for each in turns.programs.compile(turns.snapshot, examples))

    began = time.perf_counter()
    for request in requests:
        transcript = OutputProcessor(request, reader, compile_s, Guessing())
        while not transcript.finish_reason:
            row = request.prompt + transcript.tokens
            _, (sampled, captured) = turns.compute(computation(row, request, transcript.matcher))
            samples = Samples(sampled, captured, replicas)
            transcript.extend(samples, range(1), time.perf_counter() - began)
            yield transcript.next_chunk()


def _next_token(
    model: Transformer,
    state: None,
    tokens: Int[Array, "1 width"],
    params: Params,
    settings: Settings,
    *,
    hooks: Bound,
    rules: Rules,
    capture: tuple[str, ...],
) -> tuple[None, tuple[Sampled, Captured]]:
    found, _ = model.read_sites(tokens, (*capture, NORM), changes(hooks, params))
    length = (tokens != PADDING).sum(1)
    last = {site: x[0, length - 1] for site, x in found.items()}
    # The row is one large page.
    histories = Histories(tokens, np.zeros((1, 1), np.int32), length)  # type: ignore[arg-type]
    sampled = choose(model.backend, model.unembed(last[NORM]), histories, settings, rules)
    return None, (sampled, {site: last[site] for site in capture})
