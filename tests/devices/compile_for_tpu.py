"""Compiles generation for four TPU v5e chips with the real compiler and no device.

`.ci/tpu` runs this, with no network and in an environment that has libtpu. The shapes are those of
an 8-billion-parameter Llama, with batch 8 and capacity 8,192.
"""

import dataclasses
import os
import re
import sys

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import topologies
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

from benchmarks.llamas import LLAMA_1B, UserLlama
from flax_cached_attn.cache.packed import PackedCache
from flax_cached_attn.core.sharding import Split
from flax_cached_attn.decoding import loop, prefill
from flax_cached_attn.decoding.inspection import inspect_model
from flax_cached_attn.decoding.runner import Outputs, Runner
from flax_cached_attn.decoding.state import LoopInputs
from flax_cached_attn.model.protocol import adapt
from flax_cached_attn.models.decoder import Decoder
from flax_cached_attn.sampling.options import SamplingOptions
from flax_cached_attn.sampling.sampler import Sampler

BATCH, CAPACITY = 8, 8192
LLAMA = dataclasses.replace(
    LLAMA_1B,
    layers=32,
    features=4096,
    embedding_features=4096,
    mlp_features=14336,
    head_dim=128,
    tied=False,
)
COLLECTIVE = re.compile(r" (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)")


def check(mesh, backend, cache_dtype=None, layers=LLAMA.layers, drafts=0, window=None, scan=False):
    def on_mesh(tree, spec_of=lambda name, leaf: P()):
        def placed(path, leaf):
            dtype = jnp.bfloat16 if "params" in str(path) else leaf.dtype
            spec = spec_of(jax.tree_util.keystr(path), leaf)
            return jax.ShapeDtypeStruct(leaf.shape, dtype, sharding=NamedSharding(mesh, spec))

        return jax.tree.map_with_path(placed, tree)

    def weight_spec(name, leaf):
        if scan and "Block" in name:  # after the axis of the layers
            axis = 1 if re.search("out|Dense_2", name) else 2
            return P() if leaf.ndim == 2 else P(*[None] * axis, "model")
        by_rows = re.search("embedding|head|out|down", name)
        return P() if leaf.ndim == 1 else P("model", None) if by_rows else P(None, "model")

    config = dataclasses.replace(LLAMA, layers=layers, windows=(window,) * layers)
    model = Decoder(config, jnp.bfloat16, backend=backend, cache_dtype=cache_dtype)
    if scan:
        model = UserLlama(config, jnp.bfloat16, True, (("backend", backend),))
    tokens, rows = np.zeros((BATCH, CAPACITY), np.int32), np.zeros(BATCH, np.int32)
    params = jax.eval_shape(model.init, jax.random.key(0), tokens[:, :1])["params"]
    split = Split(mesh, ("data",), ("model",))
    runner = Runner.of(adapt(model, on_mesh({"params": params}, weight_spec)), BATCH)
    runner = dataclasses.replace(runner, split=split)
    info = inspect_model(runner, BATCH)
    cache = info.cache_types(BATCH, CAPACITY)
    cache = on_mesh(
        cache, lambda name, leaf: P(*[None] * scan, *split.spec(max(leaf.ndim - scan, 0)))
    )
    share = (
        sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(cache) if x.ndim > 1) // mesh.size
    )

    sampler = Sampler.of(SamplingOptions(key=jax.random.key(0), top_p=0.9, eos_id=0), 0, BATCH)
    sampler = jax.tree.map(jnp.asarray, sampler)
    job = LoopInputs(runner=None, sampler=sampler, flush=np.False_, num_drafts=drafts, info=info)
    logits = jax.ShapeDtypeStruct((BATCH, LLAMA.vocabulary), jnp.float32)
    state = on_mesh(jax.eval_shape(loop.begin, sampler, tokens, rows, Outputs(logits), rows))
    job, cache = on_mesh(job).replace(runner=runner), PackedCache.of_agreeing(cache)
    programs = {"loop": loop.decode.lower(job, (cache, None), state, *rows[:3])}
    if layers < LLAMA.layers:
        arguments = (runner, cache, tokens, rows, rows, 1024, info)
        programs["prefill"] = prefill.prefill.lower(*arguments)

    for name, lowered in programs.items():
        compiled = lowered.compile()
        memory, text = compiled.memory_analysis(), compiled.as_text()
        print(
            f"{name}, {backend}, {layers} layers{' in a scan' * scan}, "
            f"{cache_dtype or 'bfloat16'}, window {window}, "
            f"{drafts} drafts: a chip's cache {share / 1e6:.0f} MB, aliased "
            f"{memory.alias_size_in_bytes / 1e6:.0f} MB, "
            f"temporaries {memory.temp_size_in_bytes / 1e6:.0f} MB",
            flush=True,
        )
        assert memory.alias_size_in_bytes >= share
        assert ("tpu_custom_call" in text) == (backend == "pallas")
        moved = [
            x
            for x in text.splitlines()
            if COLLECTIVE.search(x) and re.search(rf",{CAPACITY},\d+,128\]", x)
        ]
        assert not moved, moved[0]
        # With a scan, the compiler lays the attention's weights out anew before the loop.
        assert layers < LLAMA.layers or memory.temp_size_in_bytes < share / (4 if scan else 10)


if __name__ == "__main__":
    if not os.environ.get("TPU_SKIP_MDS_QUERY"):
        sys.exit("libtpu would ask a cloud metadata server. Run this through .ci/tpu.")
    devices = topologies.get_topology_desc(platform="tpu", topology_name="v5e:2x2").devices
    mesh = Mesh(np.reshape(devices, (1, 4)), ("data", "model"))
    for backend in ("pallas", "xla"):
        check(mesh, backend, layers=2, cache_dtype="int8", drafts=4)
        check(mesh, backend, layers=2, window=4096)
        check(mesh, backend)
        check(mesh, backend, scan=True)
