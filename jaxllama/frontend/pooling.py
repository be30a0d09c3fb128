"""`llm.embed`: a vector for each text, pooled from the last norm's output at its tokens."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxllama.errors import NumericalError, SettingError
from jaxllama.frontend.llm_engine import LLMEngine
from jaxllama.frontend.scoring import CheckedPrompts, PassSettings
from jaxllama.hooks.sites import NORM
from jaxllama.utils.checks import brief, check_flag

_POOLED_TOKENS = {"mean": slice(None), "last": slice(-1, None)}


def embed(
    engine: LLMEngine, texts: Sequence[Any], pooling: str, normalize: bool, settings: PassSettings
) -> np.ndarray:
    if not isinstance(pooling, str) or pooling not in _POOLED_TOKENS:
        message = f"pooling must be 'mean' or 'last', got {brief(pooling)}."
        raise SettingError(message, field="pooling")
    check_flag("normalize", normalize)
    vectors = np.empty((len(texts), engine.input_processor.config.dim), np.float32)
    with CheckedPrompts(engine, texts, settings).values((NORM,)) as found:
        for i, values in found:
            if not np.isfinite(pooled := values[NORM][_POOLED_TOKENS[pooling]]).all():
                raise NumericalError(
                    f"The vector for text {i} is NaN or infinite. Load the model in a wider "
                    "dtype, and check any changed weights or hooks."
                )
            vector = pooled.mean(0, np.float64)
            vectors[i] = vector / (np.linalg.norm(vector) or 1) if normalize else vector
    return vectors
