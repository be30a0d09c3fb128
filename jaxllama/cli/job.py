"""What one round of `jaxllama generate` has to do, and where its results go."""

from typing import Any, NamedTuple

from jaxllama.cli.origin import Origin
from jaxllama.cli.prompts_file import Entry
from jaxllama.cli.results_file import FORMAT_VERSION, ResultsFile
from jaxllama.engine.request import Request
from jaxllama.utils import strict_json


class Output(NamedTuple):
    file: ResultsFile
    origin: Origin


class Job(NamedTuple):
    requests: list[Request]
    entries: list[Entry]
    num_samples: int
    as_json: bool
    output: Output | None = None

    def put(self, request: Request, fields: dict[str, Any]) -> None:
        """Writes or prints one result as a line of JSON."""
        index, sample = divmod(request.index, self.num_samples)
        record = {"index": index, "sample": sample, "meta": self.entries[index].meta, **fields}
        if self.output is None:
            print(strict_json.dumps(record), flush=True)
            return
        # On each line, since a heading would be no result, and a second file could go astray.
        record |= {"format_version": FORMAT_VERSION, "made_by": self.output.origin.of(request)}
        self.output.file.write(strict_json.dumps(record))
