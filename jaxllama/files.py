"""Reads text files however they were saved."""

import codecs
import json
import os
from pathlib import Path
from typing import Any

from jaxllama.errors import Error

PathLike = str | os.PathLike[str]

# UTF-32's little-endian mark begins with UTF-16's, so it is tried first.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode_text(data: bytes, name: str, error: type[Error] = Error) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, drops a byte-order mark and turns line ends into LF."""
    encoding = next((e for mark, e in _MARKS if data.startswith(mark)), None)
    if encoding is None:
        # Without a mark, UTF-16 shows itself by the zero byte beside each ASCII character.
        zero = data.find(0)
        encoding = "utf-8-sig" if zero < 0 else "utf-16-le" if zero % 2 else "utf-16-be"
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as e:
        line = data[: e.start].count(b"\n") + 1
        raise error(f"{name}, line {line}: not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, error: type[Error] = Error) -> str:
    try:
        return decode_text(path.read_bytes(), str(path), error)
    except OSError as e:
        raise error(f"Cannot read {path}: {e.strerror}. Check the path.") from None


def read_json(path: Path, error: type[Error] = Error) -> dict[str, Any]:
    """Reads a file that holds one JSON object."""
    text = read_text(path, error)
    try:
        value = json.loads(text)
    except (ValueError, RecursionError) as e:
        raise error(f"{path} is not valid JSON ({e}). Mend it or download it again.") from None
    if not isinstance(value, dict):
        raise error(f"{path} must hold a JSON object. Mend it or download it again.")
    return value
