"""What differs between LoRA and full training on the host: what is trained, and what is written."""

from collections.abc import Collection
from pathlib import Path
from typing import Any

from flax import nnx

from jaxllama.checkpoint import manifest
from jaxllama.checkpoint.writers.folder import check_no_file_is_replaced
from jaxllama.distributed import hosts, sharding
from jaxllama.distributed.sharding import Parameter
from jaxllama.errors import CheckpointError, SettingError
from jaxllama.frontend.llm_engine import LLMEngine
from jaxllama.lora import attaching
from jaxllama.lora.adapter import Adapter
from jaxllama.lora.folder import CONFIG
from jaxllama.lora.peft_format import check_no_file_is_lost, write_adapter
from jaxllama.model import Transformer
from jaxllama.model_loader import saving
from jaxllama.training.base_identity import base_identity
from jaxllama.training.trainer import shared_paths


class Lora:
    config_file = CONFIG  # of the result

    def __init__(
        self, base: Transformer, engine: LLMEngine, adapter: Adapter, source: str | None
    ) -> None:
        """`source` is the base's name, for the adapter's config."""
        self.model, self._source = base.copy(), source
        self.shared: dict[str, str] = {}
        if base.n_layers != base.config.n_layers:
            raise SettingError(
                f"An edit has left the model {base.n_layers} blocks, and an adapter has names for "
                f"the config's {base.config.n_layers}. Undo that edit, or use method=full."
            )
        attaching.attach(self.model, adapter)
        _check_no_module_is_repeated(engine.programs.model, self.model.lora_weights())

    def parameters(self) -> dict[str, Parameter]:
        return attaching.factor_parameters(self.model)

    def identity(self) -> dict[str, Any]:
        return base_identity(self.model)

    def check_output(self, folder: Path) -> None:
        adapter = _adapter_of(self.model)
        hosts.from_first(lambda: check_no_file_is_lost(adapter, folder))

    def write(self, trained: Transformer, folder: Path) -> None:
        adapter, config = _adapter_of(trained), trained.config
        hosts.from_first(lambda: write_adapter(adapter, config, folder, self._source, True))

    def result(self, trained: Transformer) -> dict[str, Any]:
        """The values of the run's identity that training has changed."""
        return {"adapter": _adapter_of(trained).digest()}


class Full:
    config_file = "config.json"

    def __init__(self, base: Transformer, engine: LLMEngine, progress: bool) -> None:
        self.model, self._engine, self._progress = base, engine, progress
        self.shared = shared_paths(engine.programs.model)  # which its copy `base` has forgotten

    def parameters(self) -> dict[str, Parameter]:
        return sharding.parameters(self.model.config, self.model.backend.mesh)

    def identity(self) -> dict[str, Any]:
        """It reads the weights as saving will, and so meets now whatever that would refuse."""
        try:
            identity = base_identity(self.model, saving.gathered(self.model).tensors().items())
        except SettingError as e:
            raise SettingError(
                f"The trained model could not be written to output. {e} Or leave output out, to "
                "train it in memory."
            ) from None
        return identity | {"shared_weights": self.shared or None}

    def check_output(self, folder: Path) -> None:
        hosts.from_first(lambda: check_no_file_is_replaced(folder))

    def write(self, trained: Transformer, folder: Path) -> None:
        saving.save_inside(self._engine, trained, folder, self._progress)

    def result(self, trained: Transformer) -> dict[str, Any]:
        return {"model": base_identity(trained)["model"]}


def _check_no_module_is_repeated(model: Transformer, adapted: Collection[str]) -> None:
    """The copy that is trained has a module in each place, but `model` could take only one LoRA."""
    for paths in nnx.find_duplicates(model):
        names = [".".join(map(str, path)) for path in paths]
        if any(f"{path}.".startswith(f"{name}.") for path in adapted for name in names):
            raise SettingError(
                f"{' and '.join(names)} are one module, and an adapter has a LoRA for each place. "
                "Make them copies with nnx.clone, or use method=full."
            )


def _adapter_of(model: Transformer) -> Adapter:
    adapter = attaching.gather_adapter(model)
    assert adapter
    return adapter


def has_result(method: Lora | Full, folder: Path) -> bool:
    """Whether the folder has a result with no file lost or damaged. An edit is no damage."""

    def is_whole() -> bool:
        try:
            listing = manifest.find(folder)
            listing.check(listing.files)
        except CheckpointError:
            return False
        return (folder / method.config_file).exists()

    return hosts.from_first(is_whole)
