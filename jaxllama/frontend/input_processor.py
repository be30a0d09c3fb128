"""Turns a user's prompts and options into the engine's requests: checked token ids and limits.

It needs no weights, so a command can check all its prompts before it loads them.
"""

import dataclasses
import functools
import numbers
import warnings
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxllama.chat.messages import check_messages
from jaxllama.chat.reasoning import Phase, ReasoningParser, ReasoningStart, effort_args
from jaxllama.config import ModelConfig
from jaxllama.distributed import hosts
from jaxllama.engine.request import CachedWindow, Request, reading_history
from jaxllama.errors import ContextLengthError, PromptError, SettingError, error_context
from jaxllama.sampling.defaults import Defaults
from jaxllama.sampling.options import (
    CHAT_OPTIONS,
    OPTIONS,
    REASONING_EFFORTS,
    REASONING_OPTIONS,
    Options,
    derived_seed,
)
from jaxllama.structured.matcher import start_matcher
from jaxllama.structured.reasoning_limit import ReasoningLimit
from jaxllama.structured.reply_matcher import ReplyMatcher
from jaxllama.structured.request import ReplyRules, reply_rules
from jaxllama.tokenizer import Tokenizer
from jaxllama.tokenizer.replies import Row
from jaxllama.utils.arithmetic import shared_length
from jaxllama.utils.cancellation import check_cancelled
from jaxllama.utils.checks import brief, check_names, is_empty, is_integer
from jaxllama.utils.text import count_characters, plain_data

# A prompt's limit, which holds before any time goes into tokenizing it. Prose has about 4.
CHARACTERS_PER_TOKEN = 32
LEAST_CHARACTER_LIMIT = 1_000_000

_DEFAULTS = Options()
_LENGTHS = ("max_gen_len", "max_length")


def _plain(value: Any) -> Any:
    """An array or a scalar of NumPy's, JAX's or torch's as Python's lists and numbers."""
    return value.tolist() if hasattr(value, "tolist") else value


def as_batch(prompts: Any) -> tuple[list[Any], bool]:
    """The prompts as a list, and whether a single one was given."""
    prompts = _plain(prompts)
    if isinstance(prompts, str | bytes | Mapping) or not isinstance(prompts, Iterable):
        return [prompts], True
    items = list(prompts)
    if items and (isinstance(items[0], numbers.Number) or getattr(items[0], "ndim", 1) == 0):
        return [items], True
    return items, False


def own_options(prompt: Any) -> dict[str, Any]:
    """The options that a prompt carries, if it is a mapping."""
    given = prompt if isinstance(prompt, Mapping) else {}
    return {key: value for key, value in given.items() if key not in ("prompt", "messages")}


def _is_chat(prompt: Any) -> bool:
    return isinstance(prompt, Mapping) and "messages" in prompt


def _check_keys(prompt: Mapping[str, Any]) -> None:
    if ("prompt" in prompt) == ("messages" in prompt):
        raise PromptError(
            f"Give one of 'prompt' and 'messages'; the keys here are {brief(list(prompt))}. "
            "A conversation goes to chat(), or under 'messages'."
        )
    # Scoring ignores a prompt's other keys, but these would change its result.
    keys = "system", "documents", "image", "images", "adapter"
    unsupported = [key for key in keys if not is_empty(prompt.get(key))]
    check_names(Options, unsupported, of_one_prompt=True)


@dataclasses.dataclass(frozen=True)
class InputProcessor:
    config: ModelConfig
    tokenizer: Tokenizer | None
    max_seq_len: int
    cache_tokens: int | None = None  # set only if the cache may be too small for a row
    replicas: int = 1  # along the mesh's data axis; each has its share of the cache
    window: CachedWindow | None = None  # the sliding window, if pages before it can be freed
    defaults: Defaults = dataclasses.field(default_factory=Defaults, compare=False)
    # In their place, by `adapter_name`.
    adapter_defaults: Mapping[Any, Defaults] = dataclasses.field(
        default_factory=dict, compare=False
    )

    @property
    def eos_ids(self) -> tuple[int, ...]:
        named = self.config.eos_ids
        ends = self.tokenizer.all_end_ids(named) if self.tokenizer else named
        return tuple(token for token in ends if token < self.config.vocab_size)

    @property
    def can_chat(self) -> bool:
        settings = self.tokenizer.settings if self.tokenizer else None
        return bool(settings and (settings.chat_format or settings.chat_template is not None))

    @property
    def n_tokens(self) -> int:
        """How many ids can be sampled. The embedding's rows beyond them are padding."""
        size = self.config.n_tokens or self.config.vocab_size
        return min(size, self.tokenizer.vocab_size) if self.tokenizer else size

    def longest_cached(self, options: Options | Mapping[str, Any] = _DEFAULTS) -> int:
        """The longest row with these options that the cache can serve, up to `max_seq_len`."""
        if self.cache_tokens is None:
            return self.max_seq_len
        window, share = self._window_with(options), self.cache_tokens // self.replicas
        is_enough = window is not None and window.least_cache_tokens <= share
        return self.max_seq_len if is_enough else min(share, self.max_seq_len)

    def _window_with(self, options: Options | Mapping[str, Any]) -> CachedWindow | None:
        return None if self.window is None or reading_history(options) else self.window

    def requests(self, prompts: list[Any], options: Options) -> list[Request]:
        call_seed = hosts.fresh_seed() if options.seed is None else options.seed
        requests: list[Request] = []
        for index, prompt in enumerate(prompts):
            check_cancelled()
            seed, own_seed = derived_seed(call_seed, index), own_options(prompt).get("seed")
            if index and prompt is prompts[index - 1] and own_seed is None:
                # The samples of one prompt render, tokenize and check it once.
                ids = list(requests[-1].prompt)
                request = dataclasses.replace(requests[-1], index=index, prompt=ids, seed=seed)
            else:
                with error_context(index=index if len(prompts) > 1 else None):
                    request = self.request(prompt, options, index, seed)
            requests.append(request)
        return requests

    def request(self, prompt: Any, options: Options, index: int, seed: int) -> Request:
        """Checks and tokenizes one prompt. `seed` is used unless the prompt has its own.

        A prompt may also be a request that was made before the weights were loaded. Only the
        cache's size can have changed since then.
        """
        if isinstance(prompt, Request):
            self._check_fits_cache(len(prompt.prompt), prompt.end, prompt.options)
            return dataclasses.replace(prompt, index=index)
        with error_context(field="messages" if _is_chat(prompt) else "prompt"):
            self.check_size(prompt)
            if isinstance(prompt, Mapping):
                _check_keys(prompt)
                options = options.updated(own := own_options(prompt), of_one_prompt=True)
                seed = seed if own.get("seed") is None else int(own["seed"])
            ids = self.encode(prompt, options)
            options = self._checked_against_model(options)
            self.check_length(ids, spare=1)
            rules, given = self._rules(prompt, ids, options), options
            has_free_text = rules.has_free_text and self.tokenizer is not None
            defaults = self.adapter_defaults.get(options.adapter_name, self.defaults)
            options = defaults.apply(given, len(ids), has_free_text, bool(rules.constraint))
            end, cut_by_context = self._end(len(ids), options, given)
        request = Request(
            index=index,
            prompt=ids,
            options=options,
            seed=seed,
            end=end,
            cut_by_context=cut_by_context,
            end_ids=self._end_ids(options),
            constraint=rules.constraint,
            calls=rules.calls,
            reasoning=rules.reasoning,
            reasoning_limit=self._reasoning_limit(options, rules.reasoning),
            window=self._window_with(options),
        )
        if matcher := self.new_matcher(request):
            matcher.check_start()
        return request

    def new_matcher(self, request: Request) -> ReplyMatcher | None:
        if request.masked_from is None:
            return None
        tokenizer, size, ends = self.need_tokenizer(), self.n_tokens, request.end_ids
        start = functools.partial(start_matcher, n_tokens=size, end_ids=ends, prompt=request.prompt)
        # These two may ban the tokenizer's own token, which must then leave other spellings.
        may_ban = request.options.logit_bias or request.options.logits_processor
        matcher, calls = (
            start(each, tokenizer, whole_tokens=each.option == "tools" and not may_ban)
            if each
            else None
            for each in (request.constraint, request.calls)
        )
        limit = None
        if request.reasoning and request.reasoning_limit is not None:
            unwanted = {*ends, *(request.options.logit_bias or ())}
            limit = ReasoningLimit(
                request.reasoning_limit, request.reasoning, tokenizer, size, unwanted
            )
        return ReplyMatcher(matcher, calls, limit, ends, request.options.min_gen_len)

    def _rules(self, prompt: Any, ids: list[int], options: Options) -> ReplyRules:
        start = None
        if _is_chat(prompt):  # a plain prompt's continuation is all text
            last, goes_on = prompt["messages"][-1], options.continue_final_message
            start = self.need_tokenizer().reasoning_start(ids, last, goes_on)
        if not options.has_constraint:
            return ReplyRules(reasoning=start)
        if start and (args := self._effort_args(options.reasoning_effort, options.tools)):
            options = options.updated({"template_args": {**args, **(options.template_args or {})}})
        return reply_rules(options, self.tokenizer, ids, start)

    def _effort_args(self, effort: str | None, tools: Any) -> dict[str, Any]:
        if effort is None:
            return {}
        chat = self.need_tokenizer().chat_format
        template = chat.tool_template if tools and chat.shows_tools else chat.template
        return effort_args(template.source, chat.reasoning, effort) if template else {}

    def _reasoning_limit(self, options: Options, start: ReasoningStart | None) -> int | None:
        if start is None:
            return None
        limit, effort = options.max_reasoning_len, options.reasoning_effort
        if limit is None and effort is not None:
            args, own = self._effort_args(effort, options.tools), options.template_args or {}
            if effort != "none" or all(own.get(name, x) == x for name, x in args.items()):
                limit = REASONING_EFFORTS[effort]
        if limit is None:
            return None
        may_reason = ReasoningParser(start, self.need_tokenizer().special_ids).may_reason
        return limit if may_reason else None

    def _checked_against_model(self, options: Options) -> Options:
        if options.stop and self.tokenizer is None:
            message = "stop needs a tokenizer. Pass one, or use stop_token_ids."
            raise SettingError(message, field="stop")
        for name, ids in (("stop_token_ids", options.stop_ids), ("logit_bias", options.logit_bias)):
            with error_context(name, field=name):
                self.checked_ids(list(ids or ()))
        if not options.tools:
            return options
        # Copied, because they are read again later, when the caller may have changed them.
        names = ("tools", "tool_choice")
        return options.updated({name: plain_data(getattr(options, name), name) for name in names})

    def _end(self, length: int, options: Options, given: Options) -> tuple[int, bool]:
        """The row's length at which it stops, and whether that is short of what was asked for.

        `given` is `options` before generation_config.json was applied.
        """
        asked = [] if options.max_gen_len is None else [length + options.max_gen_len]
        if options.max_length is not None:
            if options.max_length <= length:
                raise ContextLengthError(
                    f"max_length={options.max_length} leaves no room: it includes the prompt's "
                    f"{length} tokens. Raise it, or shorten the prompt."
                )
            asked.append(options.max_length)
        end = min([*asked, self.max_seq_len])
        # A length from generation_config.json or `defaults` was not chosen for this cache, so it
        # is cut to fit, where one that the caller gave is refused.
        defaulted = (options.defaults or {}).keys() - options.given
        if any(n in defaulted or getattr(options, n) != getattr(given, n) for n in _LENGTHS):
            end = min(end, max(self.longest_cached(options), length + 1))
        self._check_fits_cache(length, end, options)
        return end, end not in asked

    def _check_fits_cache(self, length: int, end: int, options: Options) -> None:
        if options.use_cache and end > (cached := self.longest_cached(options)):
            share = f"a replica's share (1/{self.replicas}) of " if self.replicas > 1 else ""
            fix = "lower max_gen_len" if length < cached else "shorten the prompt"
            raise ContextLengthError(
                f"The prompt's {length} tokens and up to {end - length} more do not fit in "
                f"{share}cache_tokens={self.cache_tokens}. Raise cache_tokens, or {fix}."
                f"{self._why_no_window(options)}",
                field="max_gen_len" if length < cached else None,
            )

    def _why_no_window(self, options: Options) -> str:
        """For a refusal, where the model's window might have been expected to prevent it."""
        if self.config.widest_window is None:
            return ""
        if self.window is None:
            return " With a draft model or superpose, a row keeps even what has left its window."
        if names := reading_history(options):
            return f" With {names[0]}, a row keeps even what has left its window."
        needed = self.window.least_cache_tokens * self.replicas
        return f" cache_tokens={needed} holds the model's window, and so serves any length."

    def _end_ids(self, options: Options) -> tuple[int, ...]:
        if options.ignore_eos:
            return options.stop_ids
        after_call = self.need_tokenizer().chat_format.call_end_ids if options.tools else ()
        return *options.stop_ids, *self.eos_ids, *after_call

    def encode(self, prompt: Any, options: Options = _DEFAULTS) -> list[int]:
        """The prompt's ids. A chat uses the chat options in `options`, unless it has its own."""
        return self._encode(prompt, "", options)

    def join(self, prompt: Any, continuation: Any) -> tuple[list[int], int]:
        """The ids of a prompt with its continuation, and the index of the first one to score.

        The two are tokenized as one text, as the model saw text in training, and a token that
        straddles the boundary belongs to the continuation. Training and the harness do the same.
        """
        ids = self.encode(prompt)
        if continuation is None:
            return ids, 1
        if not isinstance(continuation, str):
            return ids + self.checked_ids(continuation), len(ids)
        whole = self._encode(prompt, continuation, _DEFAULTS)
        first = shared_length(ids, whole)
        return (whole, first) if first else ([self.start_token(), *whole], 1)

    def find_replies(self, chat: Mapping[str, Any]) -> Row:
        """`Tokenizer.find_replies` for `messages` and its options, with this model's end tokens."""
        self.check_size(chat)
        ids, replies = self.need_tokenizer().find_replies(end_ids=self.eos_ids, **chat)
        return Row(self._within_embedding(ids), replies)

    def _encode(self, prompt: Any, continuation: str, options: Options) -> list[int]:
        own = prompt if isinstance(prompt, Mapping) else {"prompt": prompt}
        _check_keys(own)
        chat = {name: own.get(name, getattr(options, name)) for name in CHAT_OPTIONS}
        reasoning = {name: own.get(name, getattr(options, name)) for name in REASONING_OPTIONS}
        if "messages" in own:
            self.check_size([chat["tools"], chat["template_args"]])
            effort = OPTIONS["reasoning_effort"].checked(reasoning["reasoning_effort"])
            special = own.get("special_in_messages", options.special_in_messages)
            chat |= {"messages": own["messages"], "special_in_messages": special}
            return self._within_embedding(self._encode_chat(chat, effort, continuation))
        is_given = any(x is not None for x in reasoning.values())
        if is_given and self.can_chat and self.need_tokenizer().chat_format.reasoning:
            chat |= reasoning
        for name in (name for name, x in chat.items() if x is not False and not is_empty(x)):
            message = f"{name} applies only to a chat. Give messages, or leave it out."
            raise PromptError(message, field=name)
        prompt = own["prompt"]
        if isinstance(prompt, str):
            ids = self._within_embedding(self.need_tokenizer().encode(prompt + continuation))
        elif continuation:
            raise PromptError("Text cannot be tokenized together with ids. Give both in one form.")
        else:
            ids = self.checked_ids(prompt)
        return ids or [self.start_token()]

    def _encode_chat(self, chat: dict[str, Any], effort: str | None, reply: str) -> list[int]:
        tokenizer, own = self.need_tokenizer(), chat["template_args"]
        args = self._effort_args(effort, chat["tools"])
        if args and isinstance(own, Mapping | None):  # `encode_chat` refuses anything else
            chat = chat | {"template_args": {**args, **(own or {})}}
        if effort == "none" and not args and not chat["continue_final_message"]:
            # The template has no switch, so the prompt itself closes the reasoning.
            start = tokenizer.reasoning_start(tokenizer.encode_chat(**chat))
            if start and start.phase in (Phase.BEFORE, Phase.OPENED):
                reply = start.markers.skipped(start.phase) + reply
        return tokenizer.encode_chat(**chat, reply=reply)

    def _within_embedding(self, ids: list[int]) -> list[int]:
        """A tokenizer can have more tokens than the model, such as a padding added later."""
        if (token := max(ids, default=0)) >= self.config.vocab_size:
            added = self.need_tokenizer().vocabulary.added.by_id.get(token)
            text = f" ({added.content!r})" if added else ""
            raise PromptError(
                f"The text has token {token}{text}, but the model's embedding has only "
                f"{self.config.vocab_size} rows. Leave that token out."
            )
        return ids

    def start_token(self) -> int:
        if self.tokenizer and self.tokenizer.bos_id is not None:
            return self.tokenizer.bos_id
        if not self.eos_ids:
            raise PromptError("This model has no BOS or end token to start from. Give it a prompt.")
        return self.eos_ids[0]

    def need_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise PromptError("This model has no tokenizer. Give it token ids, or a tokenizer.")
        return self.tokenizer

    def checked_ids(self, ids: Any) -> list[int]:
        if not isinstance(ids := _plain(ids), list | tuple | range):
            raise PromptError(f"A prompt is a string or a list of token ids, got {brief(ids)}.")
        for token in ids:
            if type(token) is not int and not is_integer(_plain(token)):
                raise PromptError(f"A token id must be an integer, got {brief(token)}.")
            if not 0 <= token < self.config.vocab_size:
                raise PromptError(
                    f"Token id {token} is outside the vocabulary, which runs from 0 to "
                    f"{self.config.vocab_size - 1}. Encode the text with this model's tokenizer."
                )
        return [int(token) for token in ids]

    def warn_of_cut(self, stacklevel: int) -> None:
        warnings.warn(
            f"The output was cut short by the context of {self.max_seq_len} tokens. Shorten the "
            "prompt, or raise max_seq_len if the model allows.",
            stacklevel=stacklevel + 1,
        )

    def check_size(self, prompt: Any) -> None:
        """Refuses what is far too long to fit, without tokenizing it."""
        limit = max(CHARACTERS_PER_TOKEN * self.max_seq_len, LEAST_CHARACTER_LIMIT)
        size = len(prompt) if isinstance(prompt, str) else count_characters(prompt)
        if size > limit:
            if _is_chat(prompt):  # an image is the likely cause, and has an error of its own
                check_messages(prompt["messages"])
            raise ContextLengthError(
                f"The prompt has {size:,} characters, over the limit of {limit:,} for a context "
                f"of {self.max_seq_len} tokens. Shorten it."
            )

    def check_length(self, ids: Sequence[int], spare: int = 0) -> None:
        """Refuses ids that leave fewer than `spare` places of the context free."""
        if len(ids) + spare > self.max_seq_len:
            longest = self.config.context_length
            fix = f", or raise max_seq_len (up to {longest})"
            if self.max_seq_len >= longest:
                fix = ", or set a larger max_seq_len if the model was trained for one"
            longer = dataclasses.replace(self, max_seq_len=self.max_seq_len + 1)
            if longer.longest_cached() <= self.max_seq_len:
                fix = f", or raise cache_tokens={self.cache_tokens}, which bounds the context"
            raise ContextLengthError(
                f"The prompt has {len(ids)} tokens, but a context of {self.max_seq_len} has room "
                f"for {self.max_seq_len - spare}. Shorten it{fix}."
            )
