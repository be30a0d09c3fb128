"""Which adapters a model holds by name, and which of them each request of a call takes."""

import dataclasses
from collections.abc import Mapping, Sequence

from jaxllama.engine.programs import Snapshot
from jaxllama.engine.request import Request
from jaxllama.errors import SettingError, error_context
from jaxllama.lora.slots import LoraLayout, LoraSlots, NamedAdapter
from jaxllama.sampling.defaults import Defaults
from jaxllama.utils.checks import brief


@dataclasses.dataclass(frozen=True)
class NamedAdapters:
    """Replaced whole at each change, so a call keeps those with which it began."""

    layout: LoraLayout  # which only grows, so that an earlier rank never compiles again
    by_name: Mapping[str, NamedAdapter] = dataclasses.field(default_factory=dict)
    defaults: Mapping[str, Defaults] = dataclasses.field(default_factory=dict)  # of each one's rows
    last_id: int = 0

    @property
    def slots(self) -> LoraSlots | None:
        """Which they all share, so the last to go frees them."""
        return next((adapter.slots for adapter in self.by_name.values()), None)

    def adding(self, name: str, adapter: NamedAdapter, defaults: Defaults) -> "NamedAdapters":
        """The others move to its slots, which are new if its rank is greater."""
        slots = adapter.slots
        by_name = {
            own: other if other.slots is slots else dataclasses.replace(other, slots=slots)
            for own, other in self.by_name.items()
        }
        return NamedAdapters(
            slots.layout, {**by_name, name: adapter}, {**self.defaults, name: defaults}, adapter.id
        )

    def removing(self, name: str) -> "NamedAdapters":
        self.find(name, field="name")
        by_name, defaults = dict(self.by_name), dict(self.defaults)
        del by_name[name], defaults[name]
        return dataclasses.replace(self, by_name=by_name, defaults=defaults)

    def check_name(self, name: object) -> None:
        """That of a whole call, even if no prompt takes it."""
        if name is not None:
            self.find(name)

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
