"""Tells a file that a person or another program has rewritten from one that is damaged.

Neither matches its checksum, because they leave the manifest as it is. But damage in place keeps
a file's size, and the readers of JSON and safetensors refuse a file that was cut short. A template
has no such reader. `size` is what was written, or None where the manifest is too old to say.
"""

from pathlib import Path

import safetensors
import xxhash

from jaxllama.utils.files import decode_start

_OUR_SPELLING = b'"dtype": "'  # the safetensors library writes no spaces in a header


def is_other_safetensors(path: Path, size: int | None) -> bool:
    try:
        with safetensors.safe_open(path, "numpy"), path.open("rb") as file:
            header = file.read(int.from_bytes(file.read(8), "little"))
    except (safetensors.SafetensorError, OSError):
        return False
    return _OUR_SPELLING not in header or size not in (None, path.stat().st_size)


def is_edited_text(path: Path, checksum: str, size: int | None) -> bool:
    data = path.read_bytes()
    if not data or "\0" in decode_start(data):
        return False
    if xxhash.xxh3_64_hexdigest(data) == checksum:  # so it is the manifest that has changed
        return False
    if size is None:
        return True
    if path.suffix == ".jinja":
        return len(data) > size
    # `json.dump` leaves out the line end that we write, so one more digit would keep the size.
    return len(data) != size or (path.name != "tokenizer.json" and data.endswith(b"}"))
