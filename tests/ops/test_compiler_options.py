import jax
import jax.numpy as jnp

from jaxllama import ops
from jaxllama.distributed.mesh import make_mesh


def test_xla_takes_our_level_unless_the_user_has_set_one(monkeypatch):
    mesh, level = make_mesh("tensor=1"), "xla_backend_optimization_level"
    monkeypatch.setenv("XLA_FLAGS", f"--{level}=3")
    assert level not in ops.gradient_compiler_options(mesh)
    monkeypatch.delenv("XLA_FLAGS")
    options = ops.gradient_compiler_options(mesh)
    assert options[level] == ops.compiler_options(mesh)[level] == 2
    assert jax.jit(jnp.negative, compiler_options=options)(1.0) == -1
