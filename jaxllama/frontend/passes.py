"""Passes over given tokens, for the values at some sites."""

import contextlib
import itertools
from collections.abc import Generator, Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Array

from jaxllama.distributed.progress import Advance
from jaxllama.engine.input_batch import PADDING
from jaxllama.engine.turns import Turns
from jaxllama.frontend import branching
from jaxllama.frontend.branching import Values
from jaxllama.hooks.traced_hooks import Bound, Params, TracedHooks, changes
from jaxllama.model import Transformer, pages_for
from jaxllama.model.sites import EMBED, PATTERN


class Passes(NamedTuple):
    """A call's checked rows, and how to run them."""

    turns: Turns
    rows: list[list[int]]
    hooks: TracedHooks
    advance: Advance  # by each row that is done


def activations(passes: Passes, sites: tuple[str, ...]) -> list[Values]:
    found = dict(site_values(passes, sites))
    return [found[i] for i in range(len(passes.rows))]


def hidden_states(passes: Passes) -> list[np.ndarray]:
    config = passes.turns.model.config
    sites = (EMBED, *(f"blocks.{layer}" for layer in range(config.n_layers)))
    found = [np.empty((len(sites), len(row), config.dim), np.float32) for row in passes.rows]
    for group, padded in _groups(passes, sites):
        for layer, site in enumerate(sites):
            for i, states in zip(group, np.asarray(padded.pop(site)), strict=False):
                found[i][layer] = states[: len(passes.rows[i])]
    return found


def site_values(
    passes: Passes, sites: tuple[str, ...]
) -> Generator[tuple[int, Values], None, None]:
    """Rows' indices and values, by the fastest pass that gives them. Empty rows may be missing."""
    turns, rows, hooks, advance = passes
    too_long = pages_for(max(map(len, rows), default=0)) > turns.capacity.pages
    has_pattern = any(site.endswith(PATTERN) for site in sites)
    if too_long or has_pattern or hooks.for_length or hooks.calls_python:
        yield from whole_rows(passes, sites)
        return
    advance(rows.count([]))
    with contextlib.closing(branching.site_values(turns, rows, hooks, sites)) as found:
        for i, values in found:
            advance(1)
            yield i, values


def whole_rows(passes: Passes, sites: tuple[str, ...]) -> Iterator[tuple[int, Values]]:
    """Each row's index and values, from a pass that needs no cache."""
    for group, padded in _groups(passes, sites):
        found: list[Values] = [{} for _ in group]
        for site in sites:
            for i, own, x in zip(group, found, np.asarray(padded.pop(site)), strict=False):
                length = len(passes.rows[i])
                unpadded = x[:length, :, :length] if site.endswith(PATTERN) else x[:length]
                own[site] = unpadded.copy()
        yield from zip(group, found, strict=True)


def _groups(passes: Passes, sites: tuple[str, ...]) -> Iterator[tuple[list[int], dict[str, Array]]]:
    """Rows of like length go together. Pop each site's values, to free them once they are used."""
    turns, rows, hooks, advance = passes
    backend = turns.model.backend
    order = sorted(range(len(rows)), key=lambda i: len(rows[i]))
    for width, alike in itertools.groupby(order, key=lambda i: hooks.width(len(rows[i]))):
        each = 1 if len(rows) == 1 else max(1, backend.buckets.prefill[-1] // width)
        lines = each * backend.replicas
        while group := list(itertools.islice(alike, lines)):
            tokens = np.full((lines, width), PADDING, np.int32)
            for line, i in enumerate(group):
                tokens[line, : len(rows[i])] = rows[i]
            params = hooks.pack([group], lines)
            padded = turns.run(_forward, tokens, params, hooks=hooks.for_width(width), sites=sites)
            advance(len(group))
            yield group, padded


def _forward(
    model: Transformer,
    state: None,
    tokens: Array,
    params: Params,
    *,
    hooks: Bound,
    sites: tuple[str, ...],
) -> tuple[None, dict[str, Array]]:
    return None, model.read_sites(tokens, sites, changes(hooks, params))[0]
