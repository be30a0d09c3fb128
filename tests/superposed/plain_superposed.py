"""Superposed decoding as it is defined: float64, dictionaries, and no cache."""

import collections
import math

import numpy as np
from support import log_softmax

from jaxllama.engine.programs import Computation

WEIGHTS = {2: 0.01, 3: 0.04, 4: 0.15, 5: 0.18, 6: 0.12}


def count_ngrams(documents, max_order=6):
    return collections.Counter(
        tuple(document[at : at + n])
        for document in documents
        for n in range(1, max_order + 1)
        for at in range(len(document) - n + 1)
    )


def followers(documents, max_order=6):
    """By context, how often each token follows it."""
    found = collections.defaultdict(dict)
    for ngram, count in count_ngrams(documents, max_order).items():
        found[ngram[:-1]][ngram[-1]] = count
    return dict(found)


def ngram_probabilities(table, tokens, weights):
    g = collections.defaultdict(float)
    for n, weight in weights.items():
        counts = table.get(tuple(tokens[1 - n :]), {}) if len(tokens) >= n - 1 else {}
        for token, count in counts.items():
            g[token] += weight * count / sum(counts.values())
    return {token: value for token, value in sorted(g.items()) if value}


def _whole_pass(model, pool, x):
    streams = [x]
    for block in model.blocks:
        streams.append(block(streams[-1]))
    return None, (model.unembed(model.norm(streams[-1])), streams)


def superpose(
    llm,
    prompt,
    table,
    *,
    n_drafts=3,
    max_gen_len=10,
    temperature=0.06,
    n_token_sample=None,
    smoothing=None,
    alpha=0.54,
    penalty=200.0,
    ngram_weights=WEIGHTS,
):
    """The live and the finished (tokens, score), and each step's (tokens, weights, streams, p)."""
    embeddings = np.asarray(llm.model.embed(np.arange(llm.config.vocab_size)), np.float64)
    inputs = list(embeddings[prompt])
    alive, finished, states, mix = [([], 0.0)], [], [], ([prompt[-1]], [1.0])
    for _ in range(max_gen_len):
        x = np.zeros((1, 320, llm.config.dim), np.float32)
        x[0, : len(inputs)] = inputs
        whole_pass = Computation(_whole_pass, None, (x,), {})
        _, (logits, streams) = llm._engine.run(llm._engine.programs.snapshot(), whole_pass)
        logits = np.asarray(logits, np.float64)[0, len(inputs) - 1]
        streams = np.array(streams)[:, 0, len(inputs) - 1]
        states.append((*mix, streams, np.exp(log_softmax(logits))))
        top = np.argsort(-logits)[: n_token_sample or 3 * n_drafts]
        log_p = dict(zip(top.tolist(), log_softmax(logits[top] / temperature), strict=True))

        pairs = []
        for tokens, score in alive:
            g = ngram_probabilities(table, prompt + tokens, ngram_weights)
            if smoothing is None:
                gains = log_p
            elif smoothing == "all":
                gains = {t: math.log(value) for t, value in g.items()}
            else:
                gains = {
                    t: (1 - alpha) * log_p[t] + alpha * math.log(g[t]) for t in log_p if t in g
                } or {t: (1 - alpha) * log_p[t] - penalty for t in log_p}
            pairs += [([*tokens, t], score + gain) for t, gain in gains.items()]
        pairs = sorted(pairs, key=lambda pair: -pair[1])[: 2 * n_drafts]
        finished += [pair for pair in pairs if pair[0][-1] in llm.tokenizer.eos_ids]
        finished = sorted(finished, key=lambda pair: -pair[1])[:n_drafts]
        alive = [pair for pair in pairs if pair[0][-1] not in llm.tokenizer.eos_ids][:n_drafts]
        if not alive:
            break
        mix = [tokens[-1] for tokens, _ in alive], np.exp(log_softmax([s for _, s in alive]))
        inputs.append(mix[1] @ embeddings[mix[0]])
    return alive, finished, states
