"""`LLM`: a loaded model, and the one way into it for programs, the server and the commands."""

import contextlib
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from typing import Any, Self

import jax
import numpy as np
from jax.sharding import Mesh

from jaxllama.config import ModelConfig
from jaxllama.errors import SettingError
from jaxllama.frontend import gradients, scoring, stepping
from jaxllama.frontend.generation import Generation
from jaxllama.frontend.input_processor import as_batch
from jaxllama.frontend.llm_engine import LLMEngine, Stats
from jaxllama.frontend.metrics import MetricFunction
from jaxllama.frontend.outputs import Chunk, Completion, Score
from jaxllama.frontend.pooling import embed
from jaxllama.frontend.scoring import PassSettings
from jaxllama.frontend.signatures import (
    Conversation,
    IdArray,
    Prompt,
    Prompts,
    async_one_or_many,
    one_or_many,
    one_or_many_chats,
    one_or_many_pairs,
    takes_examples,
    takes_options,
    takes_prompts,
)
from jaxllama.frontend.stepping import Cache
from jaxllama.model import Transformer
from jaxllama.model_loader import adapters, saving
from jaxllama.sampling.options import Hooks, Options
from jaxllama.superposed.drafting import superpose
from jaxllama.superposed.options import SuperposedOptions
from jaxllama.superposed.results import Drafts
from jaxllama.tokenizer import Tokenizer
from jaxllama.training import calls as training
from jaxllama.training.options import Finetuning, TrainingOptions
from jaxllama.utils import display
from jaxllama.utils.files import PathLike

Sites = str | Iterable[str]
Activations = dict[str, np.ndarray]


class LLM:
    """A loaded model; see `jaxllama.load`. Any thread or task may call it, and all share a batch.

    A prompt is a string, a list of token ids, or a mapping with `prompt` or `messages` and
    options of its own. One prompt gives one result, and a list gives a list in the same order.
    """

    def __init__(self, engine: LLMEngine, source: str) -> None:
        self._engine, self._source = engine, source
        self._input_processor = engine.input_processor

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
        return self._input_processor.tokenizer

    @property
    def max_seq_len(self) -> int:
        """The longest row: a prompt and its continuation together."""
        return self._input_processor.max_seq_len

    @property
    def max_batch_size(self) -> int:
        """How many rows decode at once."""
        return self._engine.shapes.scheduler.max_rows

    @property
    def eos_ids(self) -> tuple[int, ...]:
        """The tokens that end a completion, from the model's files and its tokenizer's."""
        return self._input_processor.eos_ids

    def tokenize(self, prompt: Prompt) -> list[int]:
        """The ids that `generate` would give the model, even if they overflow its context."""
        self._input_processor.check_size(prompt)
        return self._input_processor.encode(prompt)

    @one_or_many
    @takes_options(Options)
    def generate(self, prompts: Prompts, **options: Any) -> Completion | list[Completion]:
        """A `Completion` for each prompt. A new setting, seed, stop or limit compiles nothing.

        What the model's generation_config.json states takes the place of an option's default.
        The options from `use_cache` on hold for the whole call. The rest may differ by prompt.
        """
        batch, single = as_batch(prompts)
        return _completions(self._generation(batch, options).chunks(streaming=False), single)

    @async_one_or_many
    @takes_options(Options)
    async def agenerate(self, prompts: Prompts, **options: Any) -> Completion | list[Completion]:
        """`generate` for asyncio. Cancelling the task frees its rows."""
        batch, single = as_batch(prompts)
        chunks = self._generation(batch, options).async_chunks(streaming=False)
        return _completions([chunk async for chunk in chunks], single)

    @takes_prompts
    @takes_options(Options)
    def stream(self, prompts: Prompts, **options: Any) -> Generator[Chunk, None, None]:
        """Chunks from all the prompts as they come. It is safe to stop iterating at any time."""
        return self._generation(as_batch(prompts)[0], options).chunks()

    @takes_prompts
    @takes_options(Options)
    def astream(self, prompts: Prompts, **options: Any) -> AsyncGenerator[Chunk, None]:
        """`stream` for `async for`."""
        return self._generation(as_batch(prompts)[0], options).async_chunks()

    @takes_prompts
    @takes_options(Options)
    def as_completed(
        self, prompts: Prompts, **options: Any
    ) -> Generator[tuple[int, Completion], None, None]:
        """Each prompt's index and `Completion`, as they finish. It is safe to stop at any time."""
        chunks = self._generation(as_batch(prompts)[0], options).chunks(streaming=False)
        return ((chunk.index, chunk.completion) for chunk in chunks if chunk.completion)

    @one_or_many_chats
    @takes_options(Options)
    def chat(
        self, messages: Conversation | Sequence[Conversation], **options: Any
    ) -> Completion | list[Completion]:
        """The assistant's next turn in each conversation."""
        first = messages[0] if isinstance(messages, list | tuple) and messages else None
        if isinstance(first, list | tuple):
            return self.generate([{"messages": turns} for turns in messages], **options)
        return self.generate({"messages": messages}, **options)

    @one_or_many
    @takes_options(SuperposedOptions)
    def superpose(
        self, prompts: Prompts, n_drafts: int = SuperposedOptions.n_drafts, **options: Any
    ) -> Drafts | list[Drafts]:
        """`Drafts` for each prompt, from one pass. A prompt may set max_gen_len and temperature."""
        batch, single = as_batch(prompts)
        chosen = SuperposedOptions.of({"n_drafts": n_drafts, **options})
        requests, results = chosen.requests(self._input_processor, batch), []
        with self._engine.progress_bar(chosen.progress, len(batch), "prompt") as advance:
            for drafts in superpose(self._engine, requests, chosen):
                results.append(drafts)
                advance(1)
        return results[0] if single else results

    @one_or_many
    def logits(
        self,
        prompts: Prompts,
        *,
        hooks: Hooks = None,
        progress: bool = False,
        adapter_name: str | None = None,
    ) -> np.ndarray | list[np.ndarray]:
        """A float32 array `(tokens, vocab)` for each prompt. The options are as in `generate`."""
        batch, single = as_batch(prompts)
        results = scoring.logits(self._engine, batch, PassSettings(hooks, progress, adapter_name))
        return results[0] if single else results

    @one_or_many
    def hidden_states(
        self,
        prompts: Prompts,
        *,
        hooks: Hooks = None,
        progress: bool = False,
        adapter_name: str | None = None,
    ) -> np.ndarray | list[np.ndarray]:
        """`(layers + 1, tokens, dim)`: the embeddings, then each block's output, not normed."""
        batch, single = as_batch(prompts)
        results = scoring.hidden_states(
            self._engine, batch, PassSettings(hooks, progress, adapter_name)
        )
        return results[0] if single else results

    @one_or_many
    def activations(
        self,
        prompts: Prompts,
        sites: Sites,
        hooks: Hooks = None,
        *,
        progress: bool = False,
        adapter_name: str | None = None,
    ) -> Activations | list[Activations]:
        """`{site: array}` for each prompt, tokens first. A hooked site has its hook's result."""
        batch, single = as_batch(prompts)
        results = scoring.activations(
            self._engine, batch, sites, PassSettings(hooks, progress, adapter_name)
        )
        return results[0] if single else results

    @one_or_many
    def gradients(
        self,
        prompts: Prompts,
        metric: MetricFunction | Sequence[MetricFunction],
        sites: Sites,
        hooks: Hooks = None,
        *,
        progress: bool = False,
    ) -> Activations | list[Activations]:
        """The gradient of `metric(logits)` for each value that `activations` would give.

        `metric` makes a scalar of one prompt's logits, `(tokens, vocab)`, with `jax.numpy`. It may
        be a list, with one for each prompt. A new one does not compile the model again.
        """
        batch, single = as_batch(prompts)
        results = gradients.gradients(self._engine, batch, metric, sites, hooks, progress)
        return results[0] if single else results

    @one_or_many_pairs
    def score(
        self,
        prompts: Prompts,
        continuations: Prompts | None = None,
        *,
        top_logprobs: int = 0,
        hooks: Hooks = None,
        progress: bool = False,
        adapter_name: str | None = None,
    ) -> Score | list[Score]:
        """A `Score` of every token after the first, or of each continuation given its prompt.

        One prompt may have many continuations, and many prompts one. The options are as in
        `generate`.
        """
        batch, single = as_batch(prompts)
        endings, one_ending = as_batch(continuations)
        if one_ending:
            endings *= len(batch)
        elif single:
            batch *= len(endings)
        scores = scoring.score(
            self._engine, batch, endings, top_logprobs, PassSettings(hooks, progress, adapter_name)
        )
        return scores[0] if single and one_ending else scores

    def embed(
        self,
        texts: Prompts,
        pooling: str = "mean",
        normalize: bool = True,
        *,
        hooks: Hooks = None,
        progress: bool = False,
        adapter_name: str | None = None,
    ) -> np.ndarray:
        """A float32 vector for each text: `(dim,)` for one, and `(texts, dim)` for a list.

        It is the "mean" of the last norm's output over the text's tokens, or that at the "last"
        one. `normalize` scales it to length 1.
        """
        batch, single = as_batch(texts)
        settings = PassSettings(hooks, progress, adapter_name)
        vectors = embed(self._engine, batch, pooling, normalize, settings)
        return vectors[0] if single else vectors

    def new_cache(self, batch_size: int = 1) -> Cache:
        """An empty cache for `step`, with room for `max_seq_len` tokens in each row."""
        return stepping.new_cache(self._engine, batch_size)

    def step(
        self, tokens: Sequence[Sequence[int]] | IdArray, cache: Cache, *, hooks: Hooks = None
    ) -> tuple[jax.Array, Cache]:
        """Logits `(batch, n, vocab)` for ids `(batch, n)`, and the cache to use from now on."""
        return stepping.step(self._engine, tokens, cache, hooks)

    @takes_examples
    @takes_options(TrainingOptions)
    def finetune(self, examples: Iterable[Mapping[str, Any]], **options: Any) -> Finetuning:
        """Trains a LoRA adapter, or with `method="full"` every weight. The model keeps the result.

        Each example has `text`, `prompt` and `completion`, or `messages`. Examples with `chosen`
        and `rejected` are trained by DPO.
        """
        from jaxllama.training.finetune import finetune  # which inference does without

        return finetune(self._engine, self._source, examples, options)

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

    def load_adapter(self, path: PathLike, name: str) -> None:
        """Holds a PEFT folder's adapter beside any others, for prompts with that `adapter_name`.

        Only the first, or one of a greater rank, makes the model compile again.
        """
        adapters.load_adapter(self._engine, path, name)

    def unload_adapter(self, name: str) -> None:
        """Frees the name. Calls that have begun keep the adapter."""
        adapters.unload_adapter(self._engine, name)

    @property
    def adapter_names(self) -> tuple[str, ...]:
        """Those that `load_adapter` has given."""
        return tuple(self._engine.adapters.by_name)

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

    def stats(self) -> Stats:
        """What the engine holds now. Any thread may ask, and none is held up."""
        return self._engine.stats()

    def free_cache(self) -> bool:
        """Frees the KV cache's memory until the next call. False, and nothing, if one is open."""
        return self._engine.free_cache()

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
        experts = f", {moe.top_k} of {moe.n_experts} experts" if (moe := config.moe) else ""
        weights = "closed" if self._engine.programs.closed else f"{model.nbytes / 1e6:,.1f} MB"
        rows = {
            "Model": self._source,
            "Loaded": self,
            "Shape": f"{config.n_layers} layers, {config.dim} wide, {heads}{experts}",
            "Weights": weights,
            "Context": f"{self.max_seq_len:,} tokens",
            "Adapter": f"on {n} modules" if (n := len(model.lora_weights())) else "none",
        }
        return display.table(rows.items())

    def _generation(self, batch: list[Any], given: Mapping[str, Any]) -> Generation:
        if "n_drafts" in given:
            raise SettingError(
                "n_drafts belongs to superpose, which cannot stream: a draft's earlier tokens can "
                "change until its last step. Call llm.superpose."
            )
        return Generation(self._engine, batch, Options().updated(given))


def _completions(chunks: Iterable[Chunk], single: bool) -> Completion | list[Completion]:
    done = {chunk.index: chunk.completion for chunk in chunks if chunk.completion}
    return done[0] if single else [done[i] for i in range(len(done))]
