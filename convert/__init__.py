"""Converts a checkpoint to jaxllama's Orbax folder, or exports it for transformers."""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .conversion import convert
else:
    # Imported on first use, so that the command is ready for Ctrl-C from its start.
    def __getattr__(name: str) -> Any:
        if name != "convert":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from .conversion import convert

        return convert


__all__ = ["convert"]
