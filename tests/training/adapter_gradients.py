"""The trainer's gradient for an adapter, in a form that the tests can gather."""

from jaxllama.training.options import TrainingOptions
from jaxllama.training.trainer import Trainer


def loss_and_gradient(model, batch, checkpointing):
    """The summed loss, its gradient's norm, and a model whose factors are that gradient."""
    trainer = Trainer(model, TrainingOptions(checkpointing=checkpointing), *batch.tokens.shape)
    total, norm = trainer.accumulate([batch], None, 1)
    for path in trainer.paths:
        trainer.set("weights", path, trainer.gradient(path))
    return total, norm, trainer.trained_model()
