"""Which adapters a model holds by name, and which of them each request of a call takes."""

import dataclasses
from collections.abc import Mapping, Sequence

from jaxllama.engine.programs import Snapshot
from jaxllama.engine.request import Request
from jaxllama.errors import SettingError, error_context
from jaxllama.lora.slots import LoraLayout, LoraSlots, NamedAdapter
from jaxllama.utils.checks import brief


@dataclasses.dataclass(frozen=True)
class NamedAdapters:
    """Replaced whole at each change, so a call keeps those with which it began."""

    layout: LoraLayout  # which only grows, so that an earlier rank never compiles again
    by_name: Mapping[str, NamedAdapter] = dataclasses.field(default_factory=dict)
    slots: LoraSlots | None = None  # while there is any adapter
    last_id: int = 0

    def find(self, name: object, field: str = "adapter_name") -> NamedAdapter:
        if not isinstance(name, str) or name not in self.by_name:
            known = f"Use {', '.join(map(repr, self.by_name))}" if self.by_name else ""
            raise SettingError(
                f"There is no adapter named {brief(name)}. "
                f"{known or 'Call load_adapter(path, name) first'}.",
                field=field,
            )
        return self.by_name[name]

    def assign(
        self, requests: Sequence[Request], names: Sequence[object], snapshot: Snapshot
    ) -> list[Request]:
        """Gives each request the adapter of its name, or none for None."""
        assigned = list(requests)
        for i, name in enumerate(names):
            if name is not None:
                with error_context(field="adapter_name", index=i if len(names) > 1 else None):
                    adapter = self.find(name)
                    if refusal := snapshot.named_adapter_refusal:
                        raise SettingError(refusal)
                salt = requests[i].salt + b"\0%d\0" % adapter.id  # which no cache_salt can spell
                assigned[i] = dataclasses.replace(requests[i], adapter=adapter, salt=salt)
        return assigned
