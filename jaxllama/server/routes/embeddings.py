"""OpenAI's /v1/embeddings."""

import asyncio
import base64
from typing import Literal

import numpy as np

from jaxllama.server.api_error import invalid
from jaxllama.server.body import Body, Prompts, each_prompt, tokenized
from jaxllama.server.fields import Json
from jaxllama.server.reply import FinishedReply, Reply
from jaxllama.server.service import Context

MOST_INPUTS = 2048  # OpenAI's limit


class EmbeddingRequest(Body):
    field_names = {"prompt": "input"}

    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: int | None = None

    # As in Python.
    pooling: Literal["mean", "last"] = "mean"
    normalize: bool = True

    async def reply(self, context: Context) -> Reply:
        llm, texts = context.service.llm, each_prompt(self.input)
        if self.dimensions not in (None, llm.config.dim):
            fault = f"This model's vectors have {llm.config.dim}, and cannot be shortened"
            raise invalid("dimensions", f"{fault}. Leave it out.")
        if not 1 <= len(texts) <= MOST_INPUTS or not all(texts):
            raise invalid("input", f"Give from 1 to {MOST_INPUTS} texts, of which none is empty.")
        rows = await asyncio.to_thread(tokenized, llm, texts, llm.max_seq_len)
        vectors = await context.service.dispatcher.each(
            "embed",
            rows,
            pooling=self.pooling,
            normalize=self.normalize,
            adapter_name=context.adapter_name,
        )
        data = await asyncio.to_thread(lambda: list(map(self._item, range(len(rows)), vectors)))
        usage = dict.fromkeys(("prompt_tokens", "total_tokens"), n_tokens := sum(map(len, rows)))
        content = {"object": "list", "model": context.model, "data": data, "usage": usage}
        return FinishedReply(content, n_tokens)

    def _item(self, index: int, vector: np.ndarray) -> Json:
        item = {"object": "embedding", "index": index, "embedding": vector}
        if self.encoding_format == "base64":
            item["embedding"] = base64.b64encode(vector.astype("<f4").tobytes()).decode()
        return item
