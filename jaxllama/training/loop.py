"""The training loop: DPO's reference, the steps, the held-out loss, the log and the checkpoints."""

import contextlib
import functools
import math
import sys
import time

import jax
import numpy as np
from tqdm import tqdm

from jaxllama.distributed import hosts
from jaxllama.errors import NumericalError
from jaxllama.frontend.device_memory import make_room
from jaxllama.model import Transformer
from jaxllama.training.base_identity import model_in_version_1
from jaxllama.training.examples import (
    Example,
    count_targets,
    examples_for_step,
    padded,
    with_references,
)
from jaxllama.training.memory import wanted_bytes
from jaxllama.training.methods import Full, Lora, has_result
from jaxllama.training.options import Finetuning
from jaxllama.training.plan import Plan
from jaxllama.training.run_checkpoint import State
from jaxllama.training.trainer import Trainer
from jaxllama.utils.arithmetic import ceil_div


def train(method: Lora | Full, plan: Plan) -> tuple[Transformer, Finetuning]:
    """A trained copy of the method's model."""
    model, folder = method.model, plan.folder
    wanted = wanted_bytes(model, plan.options, plan.replica_rows, plan.longest, plan.is_dpo)
    with contextlib.ExitStack() as stack:
        stack.enter_context(make_room(model.backend.mesh, wanted))
        if folder:
            identity = plan.identity() | method.identity()
            if identity.get("dropout"):  # these decide which inputs are dropped
                identity |= {"micro_batch_size": plan.rows, "mesh": dict(model.backend.mesh.shape)}
            older = functools.partial(model_in_version_1, model, plan.longest)
            stack.enter_context(folder.claimed(identity, older))
            # The user may have edited the result of a run that has ended, or saved over it.
            is_written = folder.last_step() == plan.steps and has_result(method, folder.path)
            if not is_written:
                method.check_output(folder.path)
        run = _Run(method, plan)
        run.restore()
        run.train()
        trained = run.trainer.trained_model()
        record = Finetuning(
            losses=run.losses,
            held_out_losses=list(run.held_out.values()),
            held_out_steps=list(run.held_out),
        )
        del run  # writing gathers the weights, which may need the memory of its state
        if folder:
            if not is_written:
                method.write(trained, folder.path)
            folder.record_result(method.result(trained))
    return trained, record


def learning_rates(peak: float, warmup_steps: int, steps: int) -> np.ndarray:
    """For each step. The curve starts before the first and ends after the last, so neither is 0."""
    step = np.arange(1, steps + 1)
    decay = (1 + np.cos(np.pi * (step - warmup_steps) / (steps + 1 - warmup_steps))) / 2
    return peak * np.where(step < warmup_steps, step / max(warmup_steps, 1), decay)


class _Run:
    def __init__(self, method: Lora | Full, plan: Plan) -> None:
        self.plan, self.options, self.dtype = plan, plan.options, method.model.backend.dtype
        self.trainer = Trainer(
            method.model, plan.options, plan.replica_rows, plan.longest, method.shared, plan.is_dpo
        )
        self.state = State(self.trainer, method.parameters(), plan.shapes) if plan.folder else None
        self.examples, self.held_out_examples = list(plan.examples), plan.held_out
        self.rates = learning_rates(plan.learning_rate, plan.warmup_steps, plan.steps)
        self.losses: list[float] = []
        self.held_out: dict[int, float] = {}
        self.saved_step = 0

    def restore(self) -> None:
        """Brings the run to its newest checkpoint, if it has one."""
        plan = self.plan
        saved = plan.folder.restore(self.state.shapes) if plan.folder and self.state else None
        if plan.is_dpo and not (saved and len(saved.losses) == plan.steps):
            self._add_references()  # while the weights are still those that the run began with
        if saved and self.state:
            self.state.restore(saved.tensors)
            self.losses, self.held_out = saved.losses, saved.held_out
            self.trainer.step = self.saved_step = len(saved.losses)

    def _add_references(self) -> None:
        """Also for the steps that a resumed run has behind it, so that its batches round alike."""
        plan, used = self.plan, self.plan.drawn()
        pairs, logprobs = [*plan.held_out, *(self.examples[i] for i in used)], []
        with self._progress_bar("Reference", "batch", ceil_div(len(pairs), plan.rows)) as bar:
            for batch in padded(pairs, plan.rows, plan.longest):
                logprobs.append(self.trainer.row_logprobs(batch))
                bar.update()
        pairs = with_references(pairs, np.concatenate(logprobs))
        self.held_out_examples = pairs[: len(plan.held_out)]
        for i, pair in zip(used, pairs[len(plan.held_out) :], strict=True):
            self.examples[i] = pair

    def train(self) -> None:
        plan = self.plan
        with self._progress_bar("Training", "step", plan.steps, self.trainer.step) as bar:
            while (done := self.trainer.step) < plan.steps:
                if done % self.options.eval_every == 0:
                    self._evaluate()
                self._step()
                shown = {"loss": self.losses[-1]}
                shown |= {"held_out": self.held_out[max(self.held_out)]} if self.held_out else {}
                bar.set_postfix(shown, refresh=False)
                bar.update()
            if plan.held_out:
                self._evaluate()
            else:  # nothing has yet run on the last update
                self._mean_loss(self.examples[: plan.rows])
            self._save()

    def _progress_bar(self, action: str, unit: str, total: int, done: int = 0) -> tqdm:
        hidden = not self.options.progress or hosts.index() > 0
        return tqdm(None, action, total, initial=done, unit=unit, file=sys.stderr, disable=hidden)

    def _step(self) -> None:
        began, plan, options, done = time.perf_counter(), self.plan, self.options, self.trainer.step
        examples = examples_for_step(self.examples, done, options.batch_size, options.seed)
        key = None
        if plan.adapter and plan.adapter.dropout:
            key = jax.random.fold_in(jax.random.key(options.seed % 2**31), done)
        batches = padded(examples, plan.rows, plan.longest)
        mean, norm = self.trainer.accumulate(batches, key, count_targets(examples))
        self._check("loss", mean)
        self._check("gradient", norm)
        seconds = time.perf_counter() - began
        # Only now is this state known to be good, so a checkpoint comes one step late.
        if done % options.save_every == 0:
            self._save()
        clipped = options.max_grad_norm / norm if 0 < options.max_grad_norm < norm else 1
        rate = float(self.rates[done])
        self.trainer.update(clipped, rate)
        self.losses.append(mean)
        tokens = sum(len(row.ids) - 1 for example in examples for row in example.rows)
        self._log(loss=mean, learning_rate=rate, grad_norm=norm, tokens=tokens, seconds=seconds)

    def _evaluate(self) -> None:
        if self.held_out_examples and (done := self.trainer.step) not in self.held_out:
            self.held_out[done] = self._mean_loss(self.held_out_examples)
            self._log(held_out_loss=self.held_out[done])

    def _mean_loss(self, examples: list[Example]) -> float:
        batches = padded(examples, self.plan.rows, self.plan.longest)
        total = sum(map(self.trainer.total_loss, batches))
        self._check("loss", total)
        return total / count_targets(examples)

    def _check(self, what: str, value: float) -> None:
        if not math.isfinite(value):
            kept = f" The checkpoint of step {self.saved_step} is kept." if self.saved_step else ""
            wider = ", or use bfloat16" if self.dtype == np.float16 else ""
            anew = " A run with other options needs another output." if self.plan.folder else ""
            raise NumericalError(
                f"The {what} is NaN or infinite after {self.trainer.step} steps, so training has "
                f"stopped.{kept} Lower learning_rate{wider}.{anew}"
            )

    def _log(self, **values: float) -> None:
        if self.plan.folder:
            self.plan.folder.log(self.trainer.step, **values)

    def _save(self) -> None:
        if self.plan.folder and self.state and self.trainer.step > self.saved_step:
            self.plan.folder.save(self.state, self.losses, self.held_out)
            self.saved_step = self.trainer.step
