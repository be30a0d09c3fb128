"""Implements `LLM.finetune`: plans a run, trains a copy of the model and installs the result."""

from collections.abc import Mapping
from typing import Any

import jax
from flax import nnx

from jaxllama.distributed import hosts
from jaxllama.errors import SettingError
from jaxllama.frontend.llm_engine import LLMEngine
from jaxllama.lora import attaching
from jaxllama.model import Transformer
from jaxllama.ops.quantized import Quantized
from jaxllama.training import loop
from jaxllama.training.calls import base_name, check_enabled, fully_trained, install
from jaxllama.training.examples import numbered
from jaxllama.training.methods import Full, Lora
from jaxllama.training.options import Finetuning, TrainingOptions
from jaxllama.training.plan import Plan, make_plan
from jaxllama.utils.checks import check_names
from jaxllama.utils.interrupts import uninterrupted


def finetune(
    engine: LLMEngine, source: str | None, examples: Any, given: Mapping[str, Any]
) -> Finetuning:
    """`examples` may be a `Plan`, which `jaxllama finetune` makes before it loads the weights."""
    check_enabled(engine, "finetune")
    model = engine.programs.snapshot().model
    plan = examples if isinstance(examples, Plan) else _plan(engine, model, examples, given)
    if plan.adapter:
        trained, record = loop.train(
            Lora(model, engine, plan.adapter, base_name(engine, source)), plan
        )
        install(engine, attaching.gather_adapter(trained))
    else:
        trained, record = loop.train(Full(model, engine, plan.options.progress), plan)
        weights = nnx.state(trained, nnx.Param)
        with uninterrupted():
            # Into the same variables, which modules may share and an optimizer may refer to.
            engine.programs.change_model(lambda own: nnx.update(own, weights))
            fully_trained.add(engine)
    return record


def _check_own_modules(model: Transformer, method: str) -> None:
    for keys, node in nnx.iter_graph(model):
        path = ".".join(map(str, keys))
        if isinstance(node, nnx.Dropout) and node.rate and not node.deterministic:
            raise SettingError(
                f"{path} is an nnx.Dropout, which would drop the same values at every step, since "
                "no change to its random state is kept. Call its eval(), or remove it."
            )
        value = node.get_value() if isinstance(node, nnx.Param) else None
        if method == "full" and isinstance(node, nnx.Param) and not isinstance(value, jax.Array):
            raise SettingError(
                f"{path} holds a {type(value).__name__}, and method=full trains one array in each "
                "nnx.Param. Give each array its own, or use nnx.Variable for what is not trained."
            )


def _plan(engine: LLMEngine, model: Transformer, examples: Any, given: Mapping[str, Any]) -> Plan:
    with hosts.together():
        check_names(TrainingOptions, given)
        options, held_out = TrainingOptions(**given), given.get("held_out")
        weights = jax.tree.leaves(model, is_leaf=lambda leaf: isinstance(leaf, Quantized))
        is_quantized = any(isinstance(weight, Quantized) for weight in weights)
        options.check_model(is_quantized, model.dropout_rate is not None)
        _check_own_modules(model, options.method)
        if hasattr(held_out, "__iter__"):
            held_out = numbered(held_out, "Held-out example")
        records = numbered(examples, "Example")
        hosts.agree(adapter=model.dropout_rate is not None)
    current = attaching.gather_adapter(model)
    with hosts.together():
        processor = engine.input_processor
        return make_plan(processor, model.backend, model, current, options, records, held_out)
