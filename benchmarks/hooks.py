"""Experiments with hooks, activations and gradients, beside transformers' hooks."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any

import jax
import numpy as np
import torch
import transformers
from jax.experimental.compilation_cache.compilation_cache import reset_cache

import jaxllama
from benchmarks.measuring import Bench, report, timed
from benchmarks.models import GREEDY, TOKENS, load
from jaxllama.cli.bench import SHORT_PROMPT, random_prompts

LAYER = 12
SITE = f"blocks.{LAYER}"
STRENGTHS = np.linspace(-2, 2, 20, dtype=np.float32)
SWEEP_TOKENS = 32
PROMPTS, PEER_BATCH = 200, 16
HEADS = "blocks.*.attention.heads"


class _Peer:
    def __init__(self, bench: Bench, dtype: str) -> None:
        torch.set_num_threads(bench.threads)
        self.model = transformers.AutoModelForCausalLM.from_pretrained(bench.model, dtype=dtype)
        self.layer = self.model.model.layers[LAYER]

    @classmethod
    def faster(cls, bench: Bench, trial: Callable[["_Peer"], object]) -> "_Peer":
        """Which type is faster depends on the processor and the work."""
        peers = [cls(bench, dtype) for dtype in ("bfloat16", "float32")]
        return min(peers, key=lambda peer: min(timed(lambda: trial(peer)) for _ in range(2)))

    def steer(self, prompt: list[int], offsets: np.ndarray, tokens: int = SWEEP_TOKENS) -> Any:
        """One row for each offset."""
        added = torch.tensor(offsets, dtype=self.model.dtype)[:, None]
        ids = torch.tensor([prompt] * len(offsets))
        with self.layer.register_forward_hook(lambda _, __, x: x + added):
            return self.model.generate(
                ids,
                attention_mask=torch.ones_like(ids),
                do_sample=False,
                max_new_tokens=tokens,
                eos_token_id=None,
                pad_token_id=0,
            )

    def activations(self, prompts: list[list[int]], stops_early: bool) -> None:
        """In batches of like length, with no logits."""
        kept = []

        def keep(_: Any, __: Any, x: torch.Tensor) -> None:
            kept.append(x)
            if stops_early:
                raise StopIteration

        ordered = sorted(prompts, key=len)
        with self.layer.register_forward_hook(keep), torch.inference_mode():
            for first in range(0, len(ordered), PEER_BATCH):
                rows = ordered[first : first + PEER_BATCH]
                ids = torch.tensor([row + [0] * (len(rows[-1]) - len(row)) for row in rows])
                with contextlib.suppress(StopIteration):
                    self.model.model(ids, use_cache=False)

    def gradients(self, prompts: list[list[int]], answers: np.ndarray, batch: int) -> list[Any]:
        """`(layers, tokens, features)` for each prompt, with frozen weights.

        Batches are of like length, and only each row's last token gets logits.
        """
        body = self.model.requires_grad_(False).model
        kept, found = list[torch.Tensor](), dict[int, np.ndarray]()
        order = sorted(range(len(prompts)), key=lambda i: len(prompts[i]))

        def keep(_: Any, inputs: tuple[torch.Tensor]) -> None:
            if not inputs[0].requires_grad:  # the backward pass ends at the first layer's heads
                inputs[0].requires_grad_()
            inputs[0].register_hook(kept.append)

        with contextlib.ExitStack() as stack:
            for layer in body.layers:
                stack.enter_context(layer.self_attn.o_proj.register_forward_pre_hook(keep))
            for first in range(0, len(order), batch):
                own = order[first : first + batch]
                lengths = [len(prompts[i]) for i in own]
                ids = [prompts[i] + [0] * (lengths[-1] - len(prompts[i])) for i in own]
                states = body(torch.tensor(ids), use_cache=False).last_hidden_state
                logits = self.model.lm_head(states[range(len(own)), np.subtract(lengths, 1)])
                right, wrong = logits.gather(1, torch.tensor(answers[own])).T
                (right - wrong).sum().backward()
                rows = torch.stack(kept[::-1], 1).numpy()
                found |= {i: row[:, :n] for i, row, n in zip(own, rows, lengths, strict=True)}
                kept.clear()
        return [found[i] for i in range(len(prompts))]


def sweep(bench: Bench) -> None:
    with load(bench) as llm, always_compiling():
        (prompt,) = random_prompts(llm.config.vocab_size, 1, SHORT_PROMPT)
        vector = _vector(llm)
        offsets, programs = STRENGTHS[:, None] * vector, llm._engine.programs.compiled
        generate = functools.partial(llm.generate, max_gen_len=SWEEP_TOKENS, **GREEDY)
        generate(prompt)
        generate([prompt] * len(STRENGTHS))
        unhooked = set(programs)

        def ours(batched: bool) -> float:
            for key in set(programs) - unhooked:
                del programs[key]
            strengths = STRENGTHS + np.random.default_rng().normal()  # so that no prefix is cached
            if batched:
                hooks = _steering(vector, strengths)
                return timed(lambda: generate([prompt] * len(strengths), hooks=hooks))
            return timed(lambda: [generate(prompt, hooks=_steering(vector, s)) for s in strengths])

        alone = _Peer.faster(bench, lambda peer: peer.steer(prompt, offsets[:1], 8))
        together = _Peer.faster(bench, lambda peer: peer.steer(prompt, offsets, 4))
        seconds = bench.take_turns(
            {
                "batch": lambda: ours(batched=True),
                "their batch": lambda: timed(lambda: together.steer(prompt, offsets)),
                "loop": lambda: ours(batched=False),
                "their loop": lambda: timed(
                    lambda: [alone.steer(prompt, o[None]) for o in offsets]
                ),
            },
            warm_up=False,
        )
        print(f"The loop compiled {len(set(programs) - unhooked)} programs.")
    rates = {
        name: [len(STRENGTHS) * SWEEP_TOKENS / s for s in own] for name, own in seconds.items()
    }
    for mine, theirs in (("loop", "loop"), ("batch", "loop"), ("batch", "batch")):
        measure = f"{len(STRENGTHS)} steering strengths in a {mine}"
        report(measure, rates[mine], f"transformers, in a {theirs}", rates[f"their {theirs}"])


def activations(bench: Bench) -> None:
    with load(bench) as llm:
        lengths = np.random.default_rng(0).integers(16, 129, PROMPTS)
        prompts = [random_prompts(llm.config.vocab_size, 1, length)[0] for length in lengths]
        llm.activations(prompts[:8], SITE)
        kept: list[object] = []  # or the second call would reuse the first's memory
        grown = {
            call: _peak_growth(lambda: kept.append(llm.activations(prompts, SITE)))
            for call in ("first", "second")
        }
        peer = _Peer.faster(bench, lambda peer: peer.activations(prompts[:2], True))

        def rate(work: Callable[[], object]) -> Callable[[], float]:
            return lambda: lengths.sum() / timed(work)

        contenders = {
            "ours": rate(lambda: llm.activations(prompts, SITE)),
            "transformers": rate(lambda: peer.activations(prompts, False)),
            "transformers, stopped there": rate(lambda: peer.activations(prompts, True)),
        }
        rates = bench.take_turns(contenders, warm_up=False)
        size = lengths.sum() * llm.config.dim * 4
    ours = rates.pop("ours")
    for name, theirs in rates.items():
        report(f"One layer's activations for {PROMPTS} prompts", ours, name, theirs)
    for call, peak in grown.items():
        report(f"Their memory in the {call} call, MB", peak / 1e6, "the result", size / 1e6)


def _attribution_task(vocab_size: int) -> tuple[list[list[int]], np.ndarray]:
    """32 prompts of 10 to 40 tokens, each with a right and a wrong answer."""
    rng = np.random.default_rng(0)
    prompts = [rng.integers(vocab_size, size=n).tolist() for n in rng.integers(10, 41, 32)]
    return prompts, rng.integers(vocab_size, size=(len(prompts), 2))


def gradients(bench: Bench) -> None:
    with load(bench, dtype="float32") as llm:
        prompts, answers = _attribution_task(llm.config.vocab_size)
        metrics = [lambda x, a=a, b=b: x[-1, a] - x[-1, b] for a, b in answers]
        ours: Any = functools.partial(llm.gradients, prompts, metrics, HEADS)
        theirs = functools.partial(_Peer(bench, "float32").gradients, prompts, answers)
        with always_compiling():
            print(f"The first call took {timed(ours):.1f} s.")
        for own, other in zip(ours(), theirs(8), strict=True):
            stacked = np.stack(list(own.values())).reshape(other.shape)
            np.testing.assert_allclose(stacked, other, atol=1e-3 * abs(other).max())
        batch = min((4, 8, 16, 32), key=lambda size: timed(lambda: theirs(size)))
        seconds = bench.take_turns(
            {"ours": lambda: timed(ours), "theirs": lambda: timed(lambda: theirs(batch))},
            warm_up=False,
        )
    rates = {name: [sum(map(len, prompts)) / s for s in each] for name, each in seconds.items()}
    measure = f"Gradients at every head for {len(prompts)} prompts, float32"
    report(measure, rates["ours"], f"transformers, in batches of {batch}", rates["theirs"])


def decoding(bench: Bench) -> None:
    with load(bench) as llm:

        def rate(hooks: Any) -> float:
            (prompt,) = random_prompts(llm.config.vocab_size, 1, SHORT_PROMPT)
            done = llm.generate(prompt, hooks=hooks, max_gen_len=2 * TOKENS, **GREEDY)
            return done.timing.tokens_per_s

        steering = _steering(_vector(llm), np.float32(1))
        rates = bench.take_turns({"hook": lambda: rate(steering), "none": lambda: rate(None)})
    report("Decode with a steering hook", rates["hook"], "none", rates["none"])


def _vector(llm: jaxllama.LLM) -> np.ndarray:
    return np.random.default_rng(0).standard_normal(llm.config.dim, np.float32)


def _steering(vector: np.ndarray, strength: Any) -> dict[str, jaxllama.Hook]:
    per_prompt = np.ndim(strength) == 1
    return {SITE: jaxllama.Hook(lambda x, _, own: x + own * vector, strength, per_prompt)}


@contextlib.contextmanager
def always_compiling() -> Iterator[None]:
    jax.config.update("jax_enable_compilation_cache", False)
    reset_cache()
    yield
    jax.config.update("jax_enable_compilation_cache", True)
    reset_cache()


def _peak_growth(work: Callable[[], object]) -> int:
    """Of this process's private bytes."""

    def private_bytes() -> int:
        return int(re.findall(r"RssAnon:\s+(\d+)", Path("/proc/self/status").read_text())[0]) * 1024

    before = peak = private_bytes()
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(work)
        while wait([running], timeout=0.01).not_done:
            peak = max(peak, private_bytes())
        running.result()
    return max(peak, private_bytes()) - before
