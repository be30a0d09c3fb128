"""A model class for EleutherAI's lm-evaluation-harness, which the extra `eval` installs."""

import hashlib
import itertools
import warnings
from typing import Any

from lm_eval.api.model import TemplateLM
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
from tqdm import tqdm

from jaxllama.errors import PromptError, SettingError
from jaxllama.llm import LLM
from jaxllama.model_loader.options import DEFAULT_CONTEXT
from jaxllama.utils.arithmetic import shared_length

__all__ = ["HarnessModel"]

_GROUP = 1024  # requests in a call of `score`, which holds several copies of their ids
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty")


class _Chat(str):
    """The text of a chat, which the harness passes around, with the turns that it came from.

    The text alone could not say which of the special tokens in it are the template's.
    """

    messages: list[dict[str, str]]
    continues: bool


class HarnessModel(TemplateLM):
    """Pass it as `model` to `lm_eval.simple_evaluate`. Text is tokenized, and cut on the left
    where it is too long, as the harness does it for transformers.

    What only the default `max_seq_len` is too short for is refused, unless `truncate`.
    """

    def __init__(self, llm: LLM, seed: int = 0, truncate: bool = False) -> None:
        super().__init__()
        is_short_by_default = llm.max_seq_len == DEFAULT_CONTEXT < llm.config.context_length
        self._may_cut = truncate or not is_short_by_default
        self._llm, self._seeds = llm, itertools.count(seed)
        if llm.tokenizer is None:
            raise SettingError("The harness needs a tokenizer. Load the model with one.")
        self._tokenizer = llm.tokenizer

    @property
    def max_length(self) -> int:
        return self._llm.max_seq_len

    @property
    def eot_token_id(self) -> int:
        return self._llm.eos_ids[0]

    @property
    def prefix_token_id(self) -> int:
        return self._llm.tokenize([])[0]  # what an empty prompt starts from

    @property
    def tokenizer_name(self) -> str:
        """The harness names its cache of requests by it."""
        digest = hashlib.sha256(self._tokenizer.vocabulary.data)
        digest.update(repr(self._tokenizer.settings).encode())
        return f"jaxllama-{digest.hexdigest()[:16]}"

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        """For the harness's record of the run."""
        if not chat_template:
            return None
        if isinstance(chat_template, str) and chat_template != "default":
            raise SettingError(
                f"apply_chat_template={chat_template!r} names a template, and only the default one "
                "can be used. Pass True."
            )
        return self._tokenizer.chat_template

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        """Without `add_generation_prompt`, the reply goes on with the last turn."""
        continues = not add_generation_prompt
        chat = _Chat(self._tokenizer.chat_format.text(chat_history, continues))
        chat.messages, chat.continues = chat_history, continues
        return chat

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **_: Any
    ) -> list[int]:
        if isinstance(string, _Chat):
            return self._encode_chat(string)
        return self._tokenizer.encode(string, bos=False if add_special_tokens is False else None)

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        # The harness's own cuts at the context's length, and so loses a token that straddles it.
        # Its published scores count a context's last white space with the answer, so this does too.
        if isinstance(context, _Chat):
            ids = self._encode_chat(context, continuation)
            first = shared_length(self._encode_chat(context), ids)
            while first > 1 and self._tokenizer.decode(ids[first - 1 : first]).isspace():
                first -= 1
        else:
            ids = self._tokenizer.encode(context + continuation)
            first = shared_length(self._tokenizer.encode(context.rstrip()), ids)
        return ids[:first], ids[first:]

    def _encode_chat(self, chat: _Chat, reply: str = "") -> list[int]:
        return self._tokenizer.encode_chat(
            chat.messages, continue_final_message=chat.continues, reply=reply
        )

    def loglikelihood_rolling(self, requests: list[Any], disable_tqdm: bool = False) -> list[float]:
        def windows(text: str) -> list[Any]:
            ids, start = self.tok_encode(text), self.prefix_token_id
            found = get_rolling_token_windows(ids, start, self.max_length, context_len=1)
            return [(None, *make_disjoint_window(window)) for window in found]

        groups = [windows(*request.args) for request in requests]
        scores = iter(self._loglikelihood_tokens([w for g in groups for w in g], disable_tqdm))
        return [sum(next(scores)[0] for _ in group) for group in groups]

    def generate_until(self, requests: list[Any], disable_tqdm: bool = False) -> list[str]:
        prompts = [self._prompt(*request.args) for request in requests]
        return [done.text for done in self._llm.generate(prompts, progress=not disable_tqdm)]

    def _loglikelihood_tokens(
        self, requests: list[Any], disable_tqdm: bool = False, **_: Any
    ) -> list[tuple[float, bool]]:
        if (longest := max((len(ids) for *_, ids in requests), default=0)) > self.max_length:
            raise PromptError(
                f"An answer has {longest} tokens, above max_seq_len={self.max_length}. Raise it."
            )
        # The last token is scored but never fed, so it takes no room.
        rows = [
            self._fitted([*(context or [self.prefix_token_id]), *answer], self.max_length + 1)
            for _, context, answer in requests
        ]
        # Rows that begin alike are computed together.
        order = sorted(range(len(rows)), key=rows.__getitem__)
        scores: dict[int, tuple[float, bool]] = {}
        with tqdm(None, "Scoring", len(rows), unit="request", disable=disable_tqdm) as bar:
            for group in (order[i : i + _GROUP] for i in range(0, len(order), _GROUP)):
                answers = [requests[i][2] for i in group]
                contexts = [rows[i][: len(rows[i]) - len(requests[i][2])] for i in group]
                found = self._llm.score(contexts, answers)
                scores |= {i: (s.total, s.is_greedy) for i, s in zip(group, found, strict=True)}
                bar.update(len(group))
        return [scores[i] for i in range(len(rows))]

    def _prompt(self, context: str, given: dict[str, Any]) -> dict[str, Any]:
        settings = dict(normalize_gen_kwargs(given))
        limit, stops = settings.pop("max_gen_toks"), settings.pop("until")
        del settings["do_sample"]  # the temperature says it
        if settings.get("num_beams") == 1:
            del settings["num_beams"]
        if unknown := settings.keys() - _SAMPLING:
            raise SettingError(
                f"The task's generation_kwargs set {min(unknown)}, which is not supported. Use "
                f"until, max_gen_toks, do_sample, {', '.join(_SAMPLING)}."
            )
        if limit >= self.max_length:
            raise SettingError(
                f"The task generates {limit} tokens, which leaves no room for a prompt in "
                f"max_seq_len={self.max_length}. Raise it."
            )
        return {"temperature": 0, "top_p": 1, **settings} | {
            "prompt": self._fitted(self.tok_encode(context), self.max_length - limit),
            "max_gen_len": limit,
            "stop": [stop for stop in stops if stop],
            "seed": next(self._seeds),
            "ignore_generation_config": True,  # a task sets the same terms for every model
        }

    def _fitted(self, ids: list[int], room: int) -> list[int]:
        if len(ids) > room and not self._may_cut:
            raise PromptError(
                f"A request needs {len(ids) - room + self.max_length} tokens. The model's context "
                f"has {self._llm.config.context_length}, but max_seq_len is {self.max_length} by "
                "default, which would change the score. Raise max_seq_len, or cut such requests "
                f"with --max_seq_len={self.max_length} or HarnessModel(llm, truncate=True)."
            )
        if len(ids) > room:
            warnings.warn(
                f"Some requests lose their beginning to fit max_seq_len={self.max_length}. "
                "Raise it if the model allows.",
                stacklevel=1,
            )
        return ids[-room:]
