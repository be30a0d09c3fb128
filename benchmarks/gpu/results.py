"""The run's JSON file, which the supervisor and the parts add to in turn."""

import dataclasses
import json
from pathlib import Path
from typing import Any

from jaxllama.utils import files, strict_json


@dataclasses.dataclass(frozen=True)
class Results:
    path: Path

    def read(self) -> dict[str, Any]:
        return json.loads(self.path.read_bytes())

    def write(self, results: dict[str, Any]) -> None:
        with files.atomic_write(self.path) as (partial,):
            partial.write_text(strict_json.dumps(results) + "\n")

    def update(self, **values: Any) -> None:
        self.write(self.read() | values)

    def add(self, section: str, entry: dict[str, Any], line: str) -> None:
        """Keeps the entry and prints the line at once, since the run may end at any moment."""
        self.update(**{section: [*self.read().get(section, []), entry]})
        print(line, flush=True)
