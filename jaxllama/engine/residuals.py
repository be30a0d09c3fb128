"""Carries the function that `jax.vjp` returns from one program to another."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters.partial_eval import dce_jaxpr
from jaxtyping import Array


@dataclasses.dataclass(frozen=True, eq=False)
class _Form:
    tree: Any
    places: list[int]  # of its leaves, among the arguments, the kept arrays and the unread ones
    kept: list[tuple[int, ...]]  # their shapes
    unread: list[Any]  # their types


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Residuals:
    """Made and used inside `shard_map`. Between the two, the devices' arrays lie end to end."""

    arrays: list[Array]
    form: _Form = dataclasses.field(metadata={"static": True})

    @classmethod
    def of(cls, output: Array, backward: Any, arguments: Any) -> "Residuals":
        """It leaves out the `arguments`, which both programs have and which returning would copy,
        and what only the gradients of frozen weights would read."""
        (leaves, tree), given = jax.tree.flatten(backward), jax.tree.leaves(arguments)
        jaxpr = jax.make_jaxpr(lambda function, y: function(y))(backward, output).jaxpr
        is_read = dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[1]
        read = {id(x) for x, own in zip(leaves, is_read, strict=False) if own}
        known = set(map(id, given))
        others = {id(x): x for x in leaves if id(x) not in known}.values()
        kept, unread = ([x for x in others if (id(x) in read) == want] for want in (True, False))
        places = {id(x): i for i, x in enumerate(given + kept + unread)}
        shapes, types = list(map(jnp.shape, kept)), list(map(jax.typeof, unread))
        form = _Form(tree, [places[id(x)] for x in leaves], shapes, types)
        return cls([jnp.reshape(x, jnp.shape(x) or 1) for x in kept], form)

    def backward(self, arguments: Any) -> Callable[[Any], Any]:
        arrays = [*jax.tree.leaves(arguments), *map(jnp.reshape, self.arrays, self.form.kept)]
        arrays += [jnp.zeros(each.shape, each.dtype) for each in self.form.unread]
        return jax.tree.unflatten(self.form.tree, [arrays[i] for i in self.form.places])
