"""How the reference implementation places the pairs of a token and an expert in tiles."""

import jax
import numpy as np
import pytest

from jaxllama.ops import experts


@pytest.mark.parametrize(("n_pairs", "n_experts", "size"), [(3, 8, 1), (41, 5, 4)])
def test_each_pair_has_a_place_of_its_own_in_a_tile_of_its_expert(n_pairs, n_experts, size):
    rng, place = np.random.default_rng(0), jax.jit(experts.place_in_tiles, static_argnums=(1, 2))
    for _ in range(300):
        shares = rng.dirichlet(np.full(n_experts + 2, rng.choice([0.02, 1, 50])))
        chosen = rng.choice(np.arange(-1, n_experts + 1), n_pairs, p=shares)
        owners, places = map(np.asarray, place(chosen, n_experts, size))
        is_here = (chosen >= 0) & (chosen < n_experts)
        assert len(set(places[is_here])) == is_here.sum()
        np.testing.assert_array_equal(owners[places[is_here] // size], chosen[is_here])
        assert (places[~is_here] >= len(owners) * size).all()
        assert set(owners) <= {*chosen, n_experts}
