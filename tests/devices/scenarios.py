"""Checks that need their own process, to choose its devices: `python -m ... NAME [ARGUMENTS]`."""

import re
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import flax_cached_attn as fca
from flax_cached_attn.core.checks import to_host
from flax_cached_attn.decoding import loop, sizes
from tests.models.folders import CHECKPOINTS, TOKENS, logits_of
from tests.toys import (
    close,
    compilations,
    feed,
    greedy,
    ids,
    noise,
    random_variables,
    rows,
    started,
    toy,
)

PROMPTS = ids(4, 5)
COLLECTIVE = re.compile(r" (all-gather|all-reduce|all-to-all|collective-permute|reduce-scatter)")


def mesh_of(kind):
    return jax.make_mesh((2, 2), ("data", "model"), axis_types=(kind,) * 2)


def assert_each_device_holds_a_quarter(cache):
    keys = [x for path, x in jax.tree.leaves_with_path(cache) if "cached_key" in str(path)]
    assert keys
    for key in keys:
        shapes = {shard.data.shape for shard in key.addressable_shards}
        assert shapes == {(key.shape[0] // 2, key.shape[1], key.shape[2] // 2, key.shape[3])}, (
            shapes
        )


def assert_no_collective_moves_the_cache(compiled, capacity):
    """The capacity occurs in no other float array."""
    collectives = [line for line in compiled.as_text().splitlines() if COLLECTIVE.search(line)]
    assert collectives
    assert not [line for line in collectives if re.search(rf"f32\[\d+,{capacity},\d", line)]


def own_loop():
    alone = fca.generate(*fca.models.load(CHECKPOINTS / "llama"), PROMPTS, 4).tokens
    for kind in (AxisType.Auto, AxisType.Explicit):
        model, variables = fca.models.load(CHECKPOINTS / "llama", mesh=mesh_of(kind))

        def one_token(variables, carry, _, model=model):
            token = fca.sample(carry[0])
            return fca.step(model, variables, token, cache=carry[1], method="__call__"), token

        @jax.jit
        def scanned(variables, carry, one_token=one_token):
            return jax.lax.scan(lambda *x: one_token(variables, *x), carry, length=4)

        carry, tokens = fca.prefill(model, variables, PROMPTS.tolist(), max_length=64), []
        (_, cache), in_a_scan = scanned(variables, carry)
        assert_each_device_holds_a_quarter(cache)
        assert_no_collective_moves_the_cache(scanned.lower(variables, carry).compile(), 64)
        np.testing.assert_array_equal(to_host(in_a_scan).T, alone)
        with compilations() as names:
            for _ in range(4):
                carry, token = one_token(variables, carry, None)
                tokens.append(to_host(token))
        assert names.count("jit(step)") == 1, names
        assert_each_device_holds_a_quarter(carry[1])
        np.testing.assert_array_equal(np.transpose(tokens), alone)

        mask = np.arange(5) >= np.arange(4)[:, None]
        every, _ = fca.prefill(
            model, variables, PROMPTS, attention_mask=mask, max_length=8, all_outputs=True
        )
        with jax.set_mesh(mesh_of(kind)):
            empty = fca.init_cache(model, variables, PROMPTS, max_length=8)
            direct, _ = feed(model, variables, fca.with_attention_mask(empty, mask), PROMPTS)
        close(to_host(direct)[mask], to_host(every)[mask], 1e-4)


def bundled(kind):
    alone = fca.generate(*fca.models.load(CHECKPOINTS / "llama"), PROMPTS, 8)
    mesh = mesh_of(kind)
    model, variables = fca.models.load(CHECKPOINTS / "llama", mesh=mesh)
    kernel = variables["params"]["layer_0"]["qkv"]["kernel"]
    assert kernel.addressable_shards[0].data.size == kernel.size // 2

    with compilations() as names:
        # With a `method`, even a bundled model is checked.
        options = {"return_cache": True, "method": "__call__"}
        out = fca.generate(model, variables, PROMPTS.tolist(), 8, **options)
    assert names.count("jit(prefill)") == names.count("jit(decode)") == 1
    np.testing.assert_array_equal(to_host(out.tokens), alone.tokens)
    assert_each_device_holds_a_quarter(out.cache)
    run = started(model, variables, PROMPTS, 8, method="__call__")
    with run.placement.active():
        lowered = loop.decode.lower(run.inputs, run.caches, run.state, *np.ones(3, np.int32))
    assert_no_collective_moves_the_cache(lowered.compile(), 64)
    return mesh, model, variables, alone


def explicit_mesh():
    mesh, model, variables, alone = bundled(AxisType.Explicit)
    with jax.set_mesh(mesh):
        prompts = jax.device_put(PROMPTS, P("data"))
        inside = jax.jit(lambda v, p: fca.generate(model, v, p, 8).tokens)(variables, prompts)
        np.testing.assert_array_equal(inside, alone.tokens)
        tokens = jax.device_put(TOKENS.repeat(2, axis=0), P("data"))
        logits, cache = feed(
            model, variables, fca.init_cache(model, variables, tokens, max_length=12), tokens
        )
        close(np.asarray(logits)[:1], logits_of("llama"))
        assert_each_device_holds_a_quarter(cache)
        cache = fca.select_rows(fca.reset(fca.rewind(cache, 2), [True, False]), [1, 0])
        assert np.asarray(fca.cache_lengths(cache)).tolist() == [10, 0]
        assert_each_device_holds_a_quarter(
            fca.insert_rows(fca.resize_cache(cache, 16), [0, 1], cache)
        )


def every_kind_of_generation():
    _, model, variables, alone = bundled(AxisType.Auto)
    store = fca.PrefixCache(2**20)
    for _ in range(2):
        out = fca.generate(
            model, variables, PROMPTS, 8, draft=fca.Draft(model, variables), prefix_cache=store
        )
        np.testing.assert_array_equal(out.tokens, alone.tokens)
    assert out.reused.tolist() == [4] * 4
    beams = fca.beam_search(model, variables, PROMPTS, 8, num_beams=1)
    np.testing.assert_array_equal(np.asarray(beams.tokens)[:, 0], alone.tokens)
    with compilations() as names:
        out = fca.generate(model, variables, PROMPTS.repeat(2, axis=0), 8, max_rows=2)
    np.testing.assert_array_equal(np.asarray(out.tokens)[::2], alone.tokens)
    assert names.count("jit(prefill)") == names.count("jit(decode)") == 1
    assert fca.score(model, variables, PROMPTS, alone.tokens).is_greedy.all()

    # A prefix enters beside a request that copies from an earlier row.
    prompts, prefixes = [[1, 2, 3, 4, 5], [9, 8], [1, 2, 3, 4, 6], [7, 6, 5, 4, 3]], [0, 0, 0, 4]
    whole = fca.generate(model, variables, prompts, 3, prefix_lengths=prefixes)
    parts = fca.generate(model, variables, prompts, 3, prefix_lengths=prefixes, max_rows=2)
    assert parts.reused.tolist() == [0, 0, 4, 0]
    close(parts.logprobs, whole.logprobs, 1e-4)


def with_the_loop_of_an_accelerator():
    sizes.on_accelerator = lambda: True
    bundled(AxisType.Explicit)


def shared_keys_blocks_and_masks():
    from tests.generation.test_todays_models import NO_IMAGES, PROMPTS, Modern, weights
    from tests.proof.test_masks import masked

    mesh = mesh_of(AxisType.Auto)
    for model, variables in ((Modern(), weights()), masked("padding")):
        options = {"logit_bias": NO_IMAGES["logit_bias"] | {0: -np.inf}}
        alone = fca.generate(model, variables, PROMPTS[:2], 4, **options)
        placed = jax.device_put(variables, NamedSharding(mesh, P()))
        close(
            fca.generate(model, placed, PROMPTS[:2] * 2, 4, **options).logprobs[:2],
            alone.logprobs,
            1e-4,
        )


def scanned_stacks_stay_in_place():
    mesh, capacity = mesh_of(AxisType.Auto), 4096
    for fields in ({}, {"cache_dtype": jnp.int8}, {"windows": (capacity,) * 8}):
        model, variables = toy(**{"windows": (None,) * 8, **fields}, scanned=True, limit=None)
        alone = fca.generate(model, variables, PROMPTS, 8)

        def placed(x):
            has_heads = x.ndim == 4 and x.shape[-1] == 4
            spec = P(None, None, "model") if has_heads else P()
            return jax.device_put(x, NamedSharding(mesh, spec))

        stream = fca.stream(model, jax.tree.map(placed, variables), PROMPTS, capacity - 8)
        np.testing.assert_array_equal(np.stack([next(stream) for _ in range(8)], 1), alone.tokens)
        run = stream._rows
        with run.placement.active():
            compiled = loop.decode.lower(
                run.inputs, run.caches, run.state, *np.ones(3, np.int32)
            ).compile()
        keys = max(run.caches[0].arrays, key=np.size)
        assert keys.addressable_shards[0].data.size == keys.size // 4
        # Less than a device's share of one layer's keys.
        assert compiled.memory_analysis().temp_size_in_bytes < keys.nbytes // 4 // 8


class NamesItsAxes(nnx.Module):
    def __init__(self, rows, heads, rngs):
        self.rows, self.heads = rows, heads
        self.table = nnx.Param(rngs.normal((13, 8)))
        self.qkv = nnx.Param(rngs.normal((8, 3, 2, 4)))
        self.out = nnx.Param(rngs.normal((2, 4, 13)))
        self.attention = fca.nnx.CachedAttention(decode=True, rope=fca.Rotary())

    def __call__(self, tokens):
        def layout(*rest):
            return P(self.rows, None, *rest) if self.rows else None

        x = self.table[...].at[tokens].get(out_sharding=layout())
        qkv = jnp.einsum("btf,fnhd->btnhd", x, self.qkv[...], out_sharding=layout(None, self.heads))
        y = self.attention(*jnp.unstack(qkv, axis=2))
        return jnp.einsum("bthd,hdv->btv", y, self.out[...], out_sharding=layout())


def a_model_that_names_explicit_axes():
    alone = fca.generate(NamesItsAxes(None, None, nnx.Rngs(0)), PROMPTS, 8)
    with jax.set_mesh(mesh_of(AxisType.Explicit)):
        model = NamesItsAxes("data", "model", nnx.Rngs(0))
        model.qkv = nnx.Param(jax.device_put(model.qkv[...], P(None, None, "model")))
        out = fca.generate(model, PROMPTS.tolist(), 8, return_cache=True)
        np.testing.assert_array_equal(out.tokens, alone.tokens)
        assert_each_device_holds_a_quarter(out.cache)
        inside = nnx.jit(lambda model, prompts: fca.generate(model, prompts, 8).tokens)
        np.testing.assert_array_equal(
            inside(model, jax.device_put(PROMPTS, P("data"))), alone.tokens
        )
        np.testing.assert_array_equal(
            fca.generate(model, PROMPTS, 8, max_rows=2).tokens, alone.tokens
        )


def partitioned_parameters():
    """A user's layer with Flax's metadata, which allocates its own cache under the user's `jit`."""

    def initial(*names):
        return nn.with_partitioning(nn.initializers.normal(0.5), names)

    fields = {"decode": True, "max_length": 24, "use_bias": False}
    kernels = {
        "kernel_init": initial(None, "model", None),
        "out_kernel_init": initial("model", None, None),
    }
    layer, x = fca.MultiHeadAttention(4, num_kv_heads=2, **fields, **kernels), noise(4, 3, 8)
    boxed = random_variables(layer, x)
    apply = jax.jit(lambda variables, x: layer.apply(variables, x, mutable=["cache"]))
    expected = apply(boxed, x)[0]
    for kind in (AxisType.Auto, AxisType.Explicit):
        mesh = mesh_of(kind)
        variables = jax.device_put(boxed, nn.get_sharding(boxed, mesh))
        split = jax.device_put(x, NamedSharding(mesh, P("data")))
        output, state = apply(variables, split)
        close(output, expected)
        assert_each_device_holds_a_quarter(state)
        assert_each_device_holds_a_quarter(fca.init_cache(layer, variables, split, max_length=24))
        assert_no_collective_moves_the_cache(apply.lower(variables | state, split).compile(), 24)


def under_shard_map():
    x, mesh = noise(4, 3, 2, 4), mesh_of(AxisType.Auto)
    for backend in ("auto", "xla"):
        layer = fca.CachedAttention(decode=True, max_length=200, backend=backend)

        def attend(x, layer=layer):
            return layer.apply({}, x, x, x, mutable=["cache"])[0]

        spec = P("data", None, "model")
        close(
            jax.jit(jax.shard_map(attend, mesh=mesh, in_specs=spec, out_specs=spec))(x), attend(x)
        )


def generation_under_shard_map():
    model, variables = toy()
    sampling = {"top_k": 1, "top_p": 0.9, "key": jax.random.key(0)}

    def run(variables, prompts):
        return (
            fca.generate(model, variables, prompts, 4).tokens,
            fca.generate(model, variables, prompts, 4, draft=fca.PromptLookup(), **sampling).tokens,
            fca.generate(model, variables, prompts, 4, draft=fca.Draft(model, variables)).tokens,
            fca.beam_search(model, variables, prompts, 4, num_beams=1).tokens[:, 0],
        )

    specs = {"in_specs": (P(), P("data")), "out_specs": P("data")}
    sharded = jax.shard_map(run, mesh=mesh_of(AxisType.Auto), **specs)
    expected = [greedy(model, variables, prompt, 4) for prompt in PROMPTS]
    # What was learnt of the model within the mesh must not spoil a later call outside it.
    for tokens in (*jax.jit(sharded)(variables, PROMPTS), *run(variables, PROMPTS)):
        assert tokens.tolist() == expected


def weights_on_the_second_device():
    (model, variables), second = toy(), jax.devices()[1]
    expected = [greedy(model, variables, prompt, 8) for prompt in PROMPTS]
    variables = jax.device_put(variables, second)
    empty = fca.init_cache(model, variables, PROMPTS, max_length=16)
    with compilations() as names, jax.transfer_guard_device_to_device("disallow"):
        out = fca.generate(model, variables, PROMPTS, 8, return_cache=True)
    assert rows(out) == expected
    assert names.count("jit(short_prompts)") == names.count("jit(decode)") == 1
    assert {leaf.device for leaf in jax.tree.leaves((empty, out))} == {second}


def one_of_two_processes(port, number):
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address,
        2,
        int(number),
        coordinator_bind_address=address,
        cluster_detection_method="deactivate",
    )
    assert (jax.device_count(), jax.local_device_count()) == (4, 2)
    bundled(AxisType.Auto)


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    print("passed")
