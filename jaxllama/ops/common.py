"""What the back ends share: an einsum, gradients for fast kernels, and facts of the machine."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero
from jaxtyping import Array


def einsum(subscripts: str, a: Array, b: Array) -> Array:
    """An einsum with float32 sums, which never takes TF32 for float32."""
    precision = jax.lax.Precision.HIGHEST if a.dtype == jnp.float32 else None
    return jnp.einsum(subscripts, a, b, precision=precision, preferred_element_type=jnp.float32)


Result = TypeVar("Result")


def with_reference(
    fast: Callable[..., Result], reference: Callable[..., Result]
) -> Callable[..., Result]:
    """`fast`, except that under `jax.grad` or `jax.jvp` `reference` runs in its place."""
    function = jax.custom_jvp(fast)

    def derivative(primals: tuple[Any, ...], tangents: tuple[Any, ...]) -> Any:
        # Frozen arguments, such as weights, stay out, or each would cost a matmul with zeros.
        values, tree = jax.tree.flatten(primals)
        changes = jax.tree.leaves(tangents)
        moving = [i for i, change in enumerate(changes) if not isinstance(change, SymbolicZero)]

        def partial_reference(*moved: jax.Array) -> Result:
            merged = dict(enumerate(values)) | dict(zip(moving, moved, strict=True))
            return reference(*jax.tree.unflatten(tree, merged.values()))

        return jax.jvp(partial_reference, [values[i] for i in moving], [changes[i] for i in moving])

    function.defjvp(derivative, symbolic_zeros=True)
    return function


def with_backward(fast: Callable[..., Any], backward: Callable[..., Any]) -> Callable[..., Any]:
    """`backward(gradient, *arguments)` gives the gradient of each of `fast`'s arguments."""
    function = jax.custom_vjp(fast)
    function.defvjp(
        lambda *arguments: (fast(*arguments), arguments),
        lambda arguments, gradient: backward(gradient, *arguments),
    )
    return function


def recomputed(function: Callable[..., Result]) -> Callable[..., Result]:
    """For a cheap function, of which the backward pass is to keep only the arguments.

    Within one program XLA would fuse the rest away, but it cannot between two.
    """
    return jax.checkpoint(function, prevent_cse=False)


def compute_capability(device: Any) -> int:
    """90 for an NVIDIA card that says "9.0", and 0 for any other device."""
    digits = str(getattr(device, "compute_capability", "")).replace(".", "", 1)
    return int(digits) if digits.isdigit() else 0


def read_system_file(path: str | Path) -> str:
    """Empty where this system has no such file."""
    try:
        return Path(path).read_text(errors="surrogateescape").strip()
    except OSError:
        return ""
