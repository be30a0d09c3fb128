"""`LLM`: what a user holds. It checks arguments and delegates."""

# To a type checker, a string is also a list of prompts. The first overload that fits is right.
# mypy: disable-error-code="overload-overlap"

import contextlib
from collections.abc import (
    AsyncGenerator,
    Callable,
    Generator,
    Iterable,
    Iterator,
    Mapping,
    Sequence,
)
from typing import Any, Protocol, Self, Unpack, overload

import jax
import numpy as np
from jax.sharding import Mesh

from jaxllama.config import ModelConfig
from jaxllama.distributed import hosts
from jaxllama.distributed.progress import progress_bar
from jaxllama.errors import PromptError, SettingError, error_context
from jaxllama.frontend import passes, scoring, stepping
from jaxllama.frontend.generation import CallOptions, Generation
from jaxllama.frontend.input_processor import Prompt, as_batch
from jaxllama.frontend.llm_engine import LLMEngine
from jaxllama.frontend.outputs import Chunk, Completion, Score
from jaxllama.frontend.stepping import Cache
from jaxllama.hooks.hook import Hook
from jaxllama.hooks.positions import Extent
from jaxllama.hooks.site_names import checked_sites
from jaxllama.hooks.traced import trace_processor
from jaxllama.hooks.tracing import trace_hooks
from jaxllama.model import Transformer
from jaxllama.model_loader import saving
from jaxllama.sampling.options import Keywords, Options
from jaxllama.superposed.drafting import superpose
from jaxllama.superposed.options import SuperposedKeywords, SuperposedOptions
from jaxllama.superposed.results import Drafts
from jaxllama.tokenizer import Message, Tokenizer
from jaxllama.training import calls as training
from jaxllama.training.options import Finetuning, TrainingKeywords
from jaxllama.utils import display
from jaxllama.utils.checks import check_flag, checked_integer
from jaxllama.utils.files import PathLike


class IdArray(Protocol):
    """A NumPy or JAX array. Only its number of axes tells one prompt from several."""

    def tolist(self) -> Any: ...


Several = Iterable[Prompt | IdArray]
Prompts = Prompt | Several | IdArray
Hooks = Mapping[str, Callable[[Any], Any] | Hook] | None
Sites = str | Iterable[str]
Activations = dict[str, np.ndarray]


class LLM:
    """A loaded model; see `jaxllama.load`. Any thread or task may call it, and all share a batch.

    A prompt is a string, a list of token ids, or a mapping with `prompt` or `messages` and
    options of its own. One prompt gives one result, and a list gives a list in the same order.
    """

    def __init__(self, engine: LLMEngine, source: str, fallback: Options | None = None) -> None:
        self._engine, self._source = engine, source
        self._fallback = fallback or Options()  # for what neither a call nor the model states
        self._reader = engine.input_processor

    @property
    def model(self) -> Transformer:
        """The NNX module. A weight changed in it reaches the next call."""
        return self._engine.programs.model

    @property
    def config(self) -> ModelConfig:
        return self.model.config

    @property
    def mesh(self) -> Mesh:
        return self.model.backend.mesh

    @property
    def tokenizer(self) -> Tokenizer | None:
        """None only for random weights that were given no tokenizer."""
        return self._reader.tokenizer

    @property
    def max_seq_len(self) -> int:
        """The longest row: a prompt and its continuation together."""
        return self._reader.max_seq_len

    @overload
    def generate(
        self, prompts: Prompt, *, progress: bool = ..., **options: Unpack[Keywords]
    ) -> Completion: ...
    @overload
    def generate(
        self, prompts: IdArray, *, progress: bool = ..., **options: Unpack[Keywords]
    ) -> Any: ...
    @overload
    def generate(
        self, prompts: Several, *, progress: bool = ..., **options: Unpack[Keywords]
    ) -> list[Completion]: ...
    def generate(
        self, prompts: Prompts, *, progress: bool = False, **options: Unpack[Keywords]
    ) -> Completion | list[Completion]:
        """A `Completion` for each prompt. A new setting, seed, stop or limit compiles nothing.

        What the model's generation_config.json states takes the place of the defaults below.

        Args:
            max_gen_len: new tokens at most (256). None runs to the end of the context.
            max_length: tokens at most, prompt included.
            min_gen_len: no end token comes before this many tokens.
            temperature: 0.8 by default. 0 is greedy.
            top_k: keeps this many of the best tokens. 0, the default, is off.
            top_p: keeps the fewest best tokens with this mass (0.95). 1 is off.
            min_p: drops tokens less likely than this times the best (0).
            repetition_penalty: above 1, the default, discourages tokens that the row holds.
            presence_penalty, frequency_penalty: OpenAI's, over the generated tokens (0).
            logit_bias: `{id: amount}`, added before the penalties.
            seed: the first prompt's, from which the others' are derived. Random by default.
            stop: a string or several, of which no part reaches the text.
            stop_token_ids: more end tokens.
            ignore_eos: goes on past the model's own end tokens.
            ignore_generation_config: takes only the end tokens from that file.
            choices, regex, json_schema, grammar: one at most. Text that stops matches it.
            tools, tool_choice: in OpenAI's shapes. Calls go into `Completion.tool_calls`.
            template_args: more variables for the chat template.
            continue_final_message: goes on with the assistant's last turn.
            special_in_messages: lets special tokens that a user or a tool spells be tokens.
            top_logprobs: reports this many of the best tokens at each step.
            full_logprobs: reports every token's log-probability at each step.
            use_cache: False recomputes the whole row at each step, as a check on the cache.
            logits_processor: `fn(logits, tokens, length)` changes one row's logits.
            hooks: `{site: Hook}`, or `{site: fn}`, replaces the values at a site.
            capture: sites whose values go into `Completion.activations`.
            progress: shows a bar.

        The last five hold for the whole call. The rest may differ by prompt.
        """
        batch, single = as_batch(prompts)
        chunks = self._generation(batch, options, progress).chunks(streaming=False)
        return _completions(chunks, single)

    @overload
    async def agenerate(
        self, prompts: Prompt, *, progress: bool = ..., **options: Unpack[Keywords]
    ) -> Completion: ...
    @overload
    async def agenerate(
        self, prompts: IdArray, *, progress: bool = ..., **options: Unpack[Keywords]
    ) -> Any: ...
    @overload
    async def agenerate(
        self, prompts: Several, *, progress: bool = ..., **options: Unpack[Keywords]
    ) -> list[Completion]: ...
    async def agenerate(
        self, prompts: Prompts, *, progress: bool = False, **options: Unpack[Keywords]
    ) -> Completion | list[Completion]:
        """`generate`, with its options, for asyncio. Cancelling the task frees its rows."""
        batch, single = as_batch(prompts)
        chunks = self._generation(batch, options, progress).async_chunks(streaming=False)
        return _completions([chunk async for chunk in chunks], single)

    def stream(
        self, prompts: Prompts, *, progress: bool = False, **options: Unpack[Keywords]
    ) -> Generator[Chunk, None, None]:
        """Chunks from all the prompts as they come, with `generate`'s options.

        It is safe to stop iterating at any time.
        """
        return self._generation(as_batch(prompts)[0], options, progress).chunks()

    def astream(
        self, prompts: Prompts, *, progress: bool = False, **options: Unpack[Keywords]
    ) -> AsyncGenerator[Chunk, None]:
        """`stream`, with `generate`'s options, for `async for`."""
        return self._generation(as_batch(prompts)[0], options, progress).async_chunks()

    @overload
    def chat(
        self, messages: Sequence[Message], *, progress: bool = ..., **options: Unpack[Keywords]
    ) -> Completion: ...
    @overload
    def chat(
        self,
        messages: Sequence[Sequence[Message]],
        *,
        progress: bool = ...,
        **options: Unpack[Keywords],
    ) -> list[Completion]: ...
    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        *,
        progress: bool = False,
        **options: Unpack[Keywords],
    ) -> Completion | list[Completion]:
        """The assistant's next turn in each conversation, with `generate`'s options."""
        first = messages[0] if isinstance(messages, list | tuple) and messages else None
        if isinstance(first, list | tuple):
            conversations = [{"messages": turns} for turns in messages]
            return self.generate(conversations, progress=progress, **options)
        return self.generate({"messages": messages}, progress=progress, **options)

    @overload
    def superpose(
        self,
        prompts: Prompt,
        n_drafts: int = ...,
        *,
        progress: bool = ...,
        **options: Unpack[SuperposedKeywords],
    ) -> Drafts: ...
    @overload
    def superpose(
        self,
        prompts: IdArray,
        n_drafts: int = ...,
        *,
        progress: bool = ...,
        **options: Unpack[SuperposedKeywords],
    ) -> Any: ...
    @overload
    def superpose(
        self,
        prompts: Several,
        n_drafts: int = ...,
        *,
        progress: bool = ...,
        **options: Unpack[SuperposedKeywords],
    ) -> list[Drafts]: ...
    def superpose(
        self,
        prompts: Prompts,
        n_drafts: int = SuperposedOptions.n_drafts,
        *,
        progress: bool = False,
        **options: Unpack[SuperposedKeywords],
    ) -> Drafts | list[Drafts]:
        """`Drafts` for each prompt, from one pass.

        Args:
            n_drafts: from 1 to 1,024.
            max_gen_len: new tokens at most (10).
            temperature: above 0 (0.06).
            n_token_sample: candidates at each step (3 x n_drafts).
            ngrams: an `NGrams`, which smooths the scores.
            smoothing: "geom", "all" or None. "auto", the default, is "geom" with ngrams.
            alpha: the n-grams' share of a score (0.54).
            penalty: stands for their term where they know none of a draft's candidates (200).
            ngram_weights: by order.
            hidden_states: fills each result's `states`.
            progress: shows a bar.
        """
        check_flag("progress", progress)
        batch, single = as_batch(prompts)
        chosen = SuperposedOptions.of({"n_drafts": n_drafts, **options})
        requests, results = chosen.requests(self._reader, batch), []
        with progress_bar(progress, len(batch), "prompt") as advance:
            for drafts in superpose(self._engine, requests, chosen):
                results.append(drafts)
                advance(1)
        return results[0] if single else results

    @overload
    def logits(
        self, prompts: Prompt, *, hooks: Hooks = ..., progress: bool = ...
    ) -> np.ndarray: ...
    @overload
    def logits(self, prompts: IdArray, *, hooks: Hooks = ..., progress: bool = ...) -> Any: ...
    @overload
    def logits(
        self, prompts: Several, *, hooks: Hooks = ..., progress: bool = ...
    ) -> list[np.ndarray]: ...
    def logits(
        self, prompts: Prompts, *, hooks: Hooks = None, progress: bool = False
    ) -> np.ndarray | list[np.ndarray]:
        """A float32 array `(tokens, vocab)` for each prompt. The options are as in `generate`."""
        batch, single = as_batch(prompts)
        with self._passes(self._encode(batch, [None] * len(batch))[0], hooks, progress) as rows:
            results = scoring.logits(rows)
        return results[0] if single else results

    @overload
    def hidden_states(
        self, prompts: Prompt, *, hooks: Hooks = ..., progress: bool = ...
    ) -> np.ndarray: ...
    @overload
    def hidden_states(
        self, prompts: IdArray, *, hooks: Hooks = ..., progress: bool = ...
    ) -> Any: ...
    @overload
    def hidden_states(
        self, prompts: Several, *, hooks: Hooks = ..., progress: bool = ...
    ) -> list[np.ndarray]: ...
    def hidden_states(
        self, prompts: Prompts, *, hooks: Hooks = None, progress: bool = False
    ) -> np.ndarray | list[np.ndarray]:
        """`(layers + 1, tokens, dim)`: the embeddings, then each block's output, not normed."""
        batch, single = as_batch(prompts)
        with self._passes(self._encode(batch, [None] * len(batch))[0], hooks, progress) as rows:
            results = passes.hidden_states(rows)
        return results[0] if single else results

    @overload
    def activations(
        self, prompts: Prompt, sites: Sites, hooks: Hooks = ..., *, progress: bool = ...
    ) -> Activations: ...
    @overload
    def activations(
        self, prompts: IdArray, sites: Sites, hooks: Hooks = ..., *, progress: bool = ...
    ) -> Any: ...
    @overload
    def activations(
        self, prompts: Several, sites: Sites, hooks: Hooks = ..., *, progress: bool = ...
    ) -> list[Activations]: ...
    def activations(
        self, prompts: Prompts, sites: Sites, hooks: Hooks = None, *, progress: bool = False
    ) -> Activations | list[Activations]:
        """`{site: array}` for each prompt, tokens first. A hooked site has its hook's result."""
        if not (sites := checked_sites(sites, self.config, patterns=True)):
            raise SettingError("Name at least one site, such as 'blocks.0'.")
        hosts.agree(sites=sites)
        batch, single = as_batch(prompts)
        with self._passes(self._encode(batch, [None] * len(batch))[0], hooks, progress) as rows:
            results = passes.activations(rows, sites)
        return results[0] if single else results

    @overload
    def score(
        self,
        prompts: Prompt,
        continuations: Prompt | None = ...,
        *,
        top_logprobs: int = ...,
        hooks: Hooks = ...,
        progress: bool = ...,
    ) -> Score: ...
    @overload
    def score(
        self,
        prompts: IdArray,
        continuations: Prompts | None = ...,
        *,
        top_logprobs: int = ...,
        hooks: Hooks = ...,
        progress: bool = ...,
    ) -> Any: ...
    @overload
    def score(
        self,
        prompts: Prompt,
        continuations: IdArray,
        *,
        top_logprobs: int = ...,
        hooks: Hooks = ...,
        progress: bool = ...,
    ) -> Any: ...
    @overload
    def score(
        self,
        prompts: Prompts,
        continuations: Prompts | None = ...,
        *,
        top_logprobs: int = ...,
        hooks: Hooks = ...,
        progress: bool = ...,
    ) -> list[Score]: ...
    def score(
        self,
        prompts: Prompts,
        continuations: Prompts | None = None,
        *,
        top_logprobs: int = 0,
        hooks: Hooks = None,
        progress: bool = False,
    ) -> Score | list[Score]:
        """A `Score` of every token after the first, or of each continuation given its prompt.

        One prompt may have many continuations, and many prompts one. The options are as in
        `generate`.
        """
        top_logprobs = checked_integer("top_logprobs", top_logprobs, 0)
        hosts.agree(top_logprobs=top_logprobs)
        batch, single = as_batch(prompts)
        endings, one_ending = as_batch(continuations)
        if one_ending:
            endings *= len(batch)
        elif single:
            batch *= len(endings)
        elif len(batch) != len(endings):
            raise PromptError(
                f"There are {len(batch)} prompts and {len(endings)} continuations. Give one each."
            )
        rows, firsts = self._encode(batch, endings)
        with self._passes(rows, hooks, progress) as checked:
            scores = scoring.score(checked, firsts, top_logprobs)
        return scores[0] if single and one_ending else scores

    def new_cache(self, batch_size: int = 1) -> Cache:
        """An empty cache for `step`, with room for `max_seq_len` tokens in each row."""
        return stepping.new_cache(self._engine, batch_size)

    def step(
        self, tokens: Sequence[Sequence[int]] | IdArray, cache: Cache, *, hooks: Hooks = None
    ) -> tuple[jax.Array, Cache]:
        """Logits `(batch, n, vocab)` for ids `(batch, n)`, and the cache to use from now on."""
        return stepping.step(self._engine, tokens, cache, hooks)

    def finetune(
        self,
        examples: Iterable[Mapping[str, Any]],
        *,
        held_out: Iterable[Mapping[str, Any]] | float | None = None,
        output: PathLike | None = None,
        **options: Unpack[TrainingKeywords],
    ) -> Finetuning:
        """Trains a LoRA adapter, which the model then carries.

        Args:
            examples: each has `text`, `prompt` and `completion`, or `messages`.
            held_out: examples, or a share of those above. By default a tenth, at most 256.
            output: a folder for the adapter, the log and the checkpoints.
            rank, alpha, targets, dropout, seed: of a new adapter, as in `add_adapter`.
            steps: updates. By default, one pass over the data.
            batch_size, micro_batch_size: examples in each update (4), and at a time.
            learning_rate, warmup_steps, weight_decay, max_grad_norm: of AdamW and its schedule.
            max_length: truncates longer examples. Without it, one over `max_seq_len` is refused.
            checkpointing: recomputes activations. By default, if memory is short.
            eval_every, save_every: steps between held-out losses, and between checkpoints (50).
            resume: continues the run in `output`.
            progress: shows a bar, as it does by default.
        """
        return training.finetune(self._engine, self._source, examples, held_out, output, options)

    def add_adapter(
        self,
        rank: int | None = None,
        *,
        alpha: float | None = None,
        targets: str | Sequence[str] | None = None,
        dropout: float | None = None,
        seed: int = 0,
    ) -> None:
        """A fresh LoRA that changes nothing yet. Its factors are `model`'s `nnx.LoRAParam`s."""
        training.add_adapter(
            self._engine, rank=rank, alpha=alpha, targets=targets, dropout=dropout, seed=seed
        )

    def set_adapter(self, path: PathLike | None) -> None:
        """Swaps the adapter for the one in a PEFT folder, or for none. The base stays loaded."""
        training.set_adapter(self._engine, path)

    def save_adapter(self, path: PathLike, *, overwrite: bool = False) -> None:
        """Writes the adapter as a PEFT folder."""
        training.save_adapter(self._engine, self._source, path, overwrite)

    def without_adapter(self) -> contextlib.AbstractContextManager[None]:
        """Inside the `with` block, the model is its base."""
        return training.without_adapter(self._engine)

    def save(self, folder: PathLike, to: str = "orbax", overwrite: bool = False) -> None:
        """Writes the model as it now is, with its edits and its adapter merged in.

        `to="hf"` writes a folder that transformers loads too.
        """
        saving.save(self._engine, folder, to, overwrite)

    def close(self) -> None:
        """Frees the weights and the cache."""
        self._engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<LLM: {self}>"

    def __str__(self) -> str:
        return str(self._engine)

    def _repr_html_(self) -> str:
        config, model = self.config, self.model
        heads = f"{config.n_heads} heads and {config.n_kv_heads} KV heads"
        rows = {
            "Model": self._source,
            "Loaded": self,
            "Shape": f"{config.n_layers} layers, {config.dim} wide, {heads}",
            "Weights": "closed"
            if self._engine.programs.closed
            else f"{model.nbytes / 1e6:,.1f} MB",
            "Context": f"{self.max_seq_len:,} tokens",
            "Adapter": f"on {n} modules" if (n := len(model.patches())) else "none",
        }
        return display.table(rows.items())

    def _generation(self, batch: list[Any], given: Mapping[str, Any], progress: bool) -> Generation:
        if "n_drafts" in given:
            raise SettingError(
                "n_drafts belongs to superpose, which cannot stream: a draft's earlier tokens can "
                "change until its last step. Call llm.superpose."
            )
        check_flag("progress", progress)
        options = self._fallback.updated(given)
        requests = self._reader.requests(batch, options)
        capture = () if options.capture is None else checked_sites(options.capture, self.config)
        with self._engine.programs.guard.tracing():
            processor = trace_processor(options.logits_processor, self.config, self.max_seq_len)
        lengths = [len(request.prompt) for request in requests]
        longest = max((request.end for request in requests), default=0)
        extent = Extent(lengths, longest, whole_rows=not options.use_cache)
        whole_call = CallOptions(
            use_cache=options.use_cache,
            hooks=trace_hooks(self._engine, options.hooks, extent),
            capture=capture,
            processor=processor,
            progress=progress,
        )
        return Generation(self._engine, requests, whole_call)

    def _encode(self, batch: list[Any], endings: list[Any]) -> tuple[list[list[int]], list[int]]:
        """Each row's ids, and the index of the first to score."""
        rows, firsts = [], []
        for index, (prompt, ending) in enumerate(zip(batch, endings, strict=True)):
            with error_context(index=index if len(batch) > 1 else None):
                self._reader.check_size([prompt, ending])
                ids, first = self._reader.join(prompt, ending)
                # A continuation's last token is scored but never fed, so it takes no room.
                self._reader.check_length(ids, spare=0 if ending is None else -1)
            rows.append(ids)
            firsts.append(first)
        hosts.agree(prompts=(rows, firsts))
        return rows, firsts

    @contextlib.contextmanager
    def _passes(
        self, rows: list[list[int]], hooks: Hooks, progress: bool
    ) -> Iterator[passes.Passes]:
        check_flag("progress", progress)
        turns = self._engine.turns()
        lengths = list(map(len, rows))
        extent = Extent(lengths, max(lengths, default=0), whole_rows=True)
        traced = trace_hooks(self._engine, hooks, extent)
        with progress_bar(progress, len(rows), "prompt") as advance:
            yield passes.Passes(turns, rows, traced, advance)


def _completions(chunks: Iterable[Chunk], single: bool) -> Completion | list[Completion]:
    done = {chunk.index: chunk.completion for chunk in chunks if chunk.completion}
    return done[0] if single else [done[i] for i in range(len(done))]
