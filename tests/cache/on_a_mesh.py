"""Run on four devices by `test_kinds.py`: every kind of entry, and T5, on a mesh."""

import jax
import numpy as np
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import flax_cached_attn as fca
from tests.cache import hybrid
from tests.cache.test_kinds import SOURCE, TOKENS
from tests.models.test_t5 import DATA, EXPECTED
from tests.toys import close, rows

mesh = jax.make_mesh((2, 2), ("data", "model"), axis_types=(AxisType.Auto,) * 2)


def every_kind():
    model, prefix = hybrid.Hybrid(), np.array([4, 0])
    variables = jax.device_put(hybrid.VARIABLES, NamedSharding(mesh, P()))
    table = hybrid.TABLES["embedding"]
    variables["params"]["embedding"] = jax.device_put(table, NamedSharding(mesh, P(None, "model")))
    tokens = jax.device_put(TOKENS[:, :7], NamedSharding(mesh, P("data")))
    cache = fca.init_cache(model, variables, tokens, SOURCE, prefix, max_length=24)
    for name, leaf, share in [
        ("Recurrent_0", "state_1", (2, 1, 8)),
        ("CachedAttention_0", "prefix_lengths", (2, 1)),
        ("CachedAttention_1", "source_key", (2, 1, 3, 1, 4)),
    ]:
        assert cache["stack"][name][leaf].addressable_shards[0].data.shape == share, leaf
    _, cache = hybrid.feed(model, cache, tokens, np.array([7, 7]), SOURCE, prefix)
    cache = fca.reset(fca.select_rows(cache, [1, 0]), [True, False])
    logits, _ = hybrid.feed(model, cache, tokens, np.array([7, 7]), SOURCE, 0 * prefix)
    close(logits[0], hybrid.oracle(model, TOKENS[0, :7], SOURCE[0]), 1e-4)
    close(logits[1], hybrid.oracle(model, TOKENS[:, :7].ravel(), SOURCE[0], 4)[7:], 1e-4)


def t5(mesh):
    model, variables = fca.models.load(DATA / "gated", mesh=mesh)
    prompts, source = model.prepare(variables, EXPECTED["gated"]["sources"][:2])
    out = fca.generate(model, variables, prompts, 12, row_kwargs=source, eos_id=1)
    assert rows(out) == EXPECTED["gated"]["greedy"][:2]


if __name__ == "__main__":
    every_kind()
    t5(mesh)
    t5(jax.make_mesh((2, 2), ("data", "model"), axis_types=(AxisType.Explicit,) * 2))
