"""vLLM's /tokenize and /detokenize."""

from typing import Annotated

from pydantic import Field

from jaxllama.errors import error_context
from jaxllama.server.api_error import invalid
from jaxllama.server.body import Body
from jaxllama.server.chat import prompt_ids
from jaxllama.server.fields import Ids
from jaxllama.server.reply import FinishedReply, Reply
from jaxllama.server.routes.chat_completions import ChatCompletionRequest, Turn
from jaxllama.server.service import Context, Service
from jaxllama.utils.cancellation import check_cancelled

_OF_A_CHAT = ("tools", "chat_template_kwargs", "continue_final_message")


class TokenizeRequest(ChatCompletionRequest):
    """It takes a whole chat request, and gives the ids that the model would get for that."""

    prompt: str | None = None
    messages: Annotated[list[Turn], Field(fail_fast=True)] = []
    add_special_tokens: bool | None = None  # by default, only to a prompt: a template has its own
    return_token_strs: bool = False

    def _reply(self, context: Context) -> Reply:
        service = context.service
        if (self.prompt is None) != bool(self.messages):
            raise invalid("prompt", "Give either prompt or messages.")
        ids = self._chat_ids(service) if self.prompt is None else self._ids(service, self.prompt)
        name = service.formatter.token_text
        return FinishedReply(
            {
                "count": len(ids),
                "max_model_len": service.llm.max_seq_len,
                "tokens": ids,
                "token_strs": [name(i).text for i in ids] if self.return_token_strs else None,
            }
        )

    def _ids(self, service: Service, prompt: str) -> list[int]:
        if given := [name for name in _OF_A_CHAT if getattr(self, name)]:
            raise invalid(given[0], "It applies only to a chat. Give messages, or leave it out.")
        with error_context(field="prompt"):
            ids = service.llm.tokenize(prompt)  # which refuses a text that would take very long
        is_bare = self.add_special_tokens is False
        return service.tokenizer.encode(prompt, bos=False) if is_bare else ids

    def _chat_ids(self, service: Service) -> list[int]:
        job = self.job(service.llm, service.defaults)
        ids = job.prompts[0] if isinstance(job.prompts[0], list) else prompt_ids(service.llm, job)
        start = service.tokenizer.encode("") if self.add_special_tokens else []
        return ids if ids[: len(start)] == start else start + ids


class DetokenizeRequest(Body):
    tokens: Ids

    def _reply(self, context: Context) -> Reply:
        """Unlike `decode`, it spells special tokens, so that a chat's prompt can be read."""
        tokenizer = context.service.tokenizer
        names = {token: name for name, token in tokenizer.special_ids.items()}
        stream, pieces = tokenizer.stream([]), []
        with error_context(field="tokens"):
            for token in self.tokens:
                check_cancelled()
                pieces.append(stream.push(token) + names.get(token, ""))
        return FinishedReply({"prompt": "".join(pieces) + stream.flush()})
