"""Compiles generation for a T4 and an H100 with XLA's real compiler and no device.

It reads the optimised programs for copies of the cache or the weights, and for control flow. The
shapes are those of a 1-billion-parameter Llama with three of its layers, at batch 8 and capacity
8,192. It needs JAX's CUDA plugin, NVRTC and `ptxas`; `.ci/compilers` installs them.
"""

import dataclasses
import functools
import math
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_cached_attn as fca
from benchmarks import llamas
from flax_cached_attn.cache.packed import PackedCache
from flax_cached_attn.decoding import beams, caches, loop, prefill, sizes
from flax_cached_attn.decoding.inspection import inspect_model
from flax_cached_attn.decoding.runner import Outputs, Runner
from flax_cached_attn.decoding.state import LoopInputs
from flax_cached_attn.fusion import stages
from flax_cached_attn.kernels.cuda import trial
from flax_cached_attn.kernels.lowering import Target
from flax_cached_attn.model.protocol import adapt
from flax_cached_attn.models.decoder import Decoder
from flax_cached_attn.sampling.options import SamplingOptions
from flax_cached_attn.sampling.sampler import Sampler
from tests.devices import absent_gpus, hlo

BATCH, CAPACITY, LAYERS = 8, 8192, 3
CONFIG = dataclasses.replace(llamas.LLAMA_1B, layers=LAYERS)
KEYS = BATCH * CAPACITY * CONFIG.kv_heads * CONFIG.head_dim
JOINED_WEIGHTS = (CONFIG.features, 2 * CONFIG.mlp_features)
RING = CAPACITY - 16
# A GPU, the model's dtype and the kernel.
T4, T4_BFLOAT16 = ("T4", "float16", "xla"), ("T4", "bfloat16", "xla")
H100, H100_CUDA = ("H100", "bfloat16", "xla"), ("H100", "bfloat16", "cuda")
device = functools.cache(absent_gpus.device)


@pytest.fixture(autouse=True)
def as_if_the_gpu_were_here(monkeypatch):
    monkeypatch.setattr(sizes, "on_accelerator", lambda: True)
    monkeypatch.setattr("flax_cached_attn.decoding.runner.unrolls_scans", lambda: True)
    monkeypatch.setattr(stages, "Target", SimpleNamespace(default=lambda: Target("cuda")))
    monkeypatch.setattr(trial, "_failure", lambda gpu, variant: None)  # Nothing can run there.


def backend(setup):
    """Naming the CUDA kernel would ask for a GPU that is really there."""
    return "auto" if setup[2] == "cuda" else setup[2]


def bundled(setup, window=None, cache_dtype=None):
    config = dataclasses.replace(CONFIG, windows=(window,) * LAYERS)
    return Decoder(config, jnp.dtype(setup[1]), backend=backend(setup), cache_dtype=cache_dtype)


def scanned(setup, **options):
    options = (*options.items(), ("backend", backend(setup)))
    return llamas.UserLlama(CONFIG, jnp.dtype(setup[1]), True, options)


def compiled(setup, program, *args):
    sharding = jax.NamedSharding(jax.sharding.Mesh([device(setup[0])], "gpu"), jax.P())

    def on_the_gpu(leaf):
        is_array = hasattr(leaf, "shape")
        return jax.ShapeDtypeStruct(leaf.shape, leaf.dtype, sharding=sharding) if is_array else leaf

    return program.lower(*jax.tree.map(on_the_gpu, args)).compile()


def job_and_cache(model, batch=BATCH, drafts=0, stored=None, **sampling):
    weights = jax.tree.map(lambda x: x.update(dtype=stored or x.dtype), llamas.weight_shapes(model))
    runner = Runner.of(adapt(model, weights), batch)
    sampler = Sampler.of(SamplingOptions(eos_id=0, **sampling), 0, batch)
    info = inspect_model(runner, batch)
    job = LoopInputs(
        runner=runner,
        sampler=jax.tree.map(jnp.asarray, sampler),
        flush=np.False_,
        num_drafts=drafts,
        info=info,
    )
    return job, PackedCache.of_agreeing(info.cache_types(batch, CAPACITY))


def start_of(batch):
    """Prompts, their lengths and their last logits."""
    logits = jax.ShapeDtypeStruct((batch, CONFIG.vocabulary), jnp.float32)
    return np.zeros((batch, CAPACITY), np.int32), np.zeros(batch, np.int32), logits


def decode_loop(setup, model, batch=BATCH, prompts=None, **options):
    """With a number of `prompts`, the rows share those, and have 256 slots of their own."""
    job, cache = job_and_cache(model, batch, **options)
    if prompts:
        rows = np.arange(prompts, dtype=np.int32)
        cache = jax.eval_shape(lambda x: caches.share_rows(x, rows, batch // prompts, 256), cache)
    tokens, rows, logits = start_of(batch)
    state = jax.eval_shape(loop.begin, job.sampler, tokens, rows, Outputs(logits), rows)
    arguments = job, (cache, None), state, *np.zeros(3, np.int32)
    return hlo.parse(compiled(setup, loop.decode, *arguments).as_text())


def is_of_size(results, elements):
    shapes = [shape for _, shape in results]
    # A user's two MLP matrices, which XLA may join, happen to be as large as a layer's keys.
    return any(math.prod(shape) == elements and shape != JOINED_WEIGHTS for shape in shapes)


def copies_and_reads(program, elements=KEYS):
    """Of the arrays of this size: the kernels that make one, and a kernel for each read of one."""
    kernels = [kernel for kernel in hlo.kernels(program) if not kernel.updates_in_place]
    reads = [k for k in kernels for x in k.whole_operands if is_of_size(x.results, elements)]
    return [kernel for kernel in kernels if is_of_size(kernel.new_results, elements)], reads


def assert_cache_is_read_once(program, passes=1):
    copies, reads = copies_and_reads(program)
    assert not copies
    assert len(reads) == 2 * LAYERS * passes, reads


def cases(names, *values):
    def name_of(value):
        return "-".join(value) if isinstance(value, tuple) else None

    return pytest.mark.parametrize(names, values, ids=name_of)


@cases(
    "setup, model, window",
    (T4, bundled, RING),
    (T4, scanned, None),
    (H100, bundled, None),
    (H100, scanned, RING),
    (H100_CUDA, scanned, None),
)
def test_a_step_in_generate_with_top_p(setup, model, window):
    program = decode_loop(setup, model(setup, window=window), key=jax.random.key(0), top_p=0.9)
    assert_cache_is_read_once(program)
    assert len(hlo.control_flow(program)) == 1
    has_kernel = any("xla.gpu.ptx" in kernel.text for kernel in hlo.kernels(program))
    assert has_kernel == (setup == H100_CUDA)


@cases(
    "setup, window, time, cache_dtype",
    (T4, None, 1, None),
    (T4, RING, 5, None),
    (T4, None, 1, "int8"),
    (T4_BFLOAT16, RING, 5, None),
    (H100, RING, 1, None),
    (H100, None, 1, "int8"),
    (H100, RING, 5, "int8"),
    (H100_CUDA, RING, 5, "int8"),
)
def test_a_direct_apply(setup, window, time, cache_dtype):
    model, tokens = bundled(setup, window, cache_dtype), np.zeros((BATCH, time), np.int32)
    weights = llamas.weight_shapes(model)
    cache = jax.eval_shape(lambda w: fca.init_cache(model, w, tokens, max_length=CAPACITY), weights)

    @functools.partial(jax.jit, donate_argnums=0)
    def step(cache, weights, tokens):
        return model.apply(weights | {"cache": cache}, tokens, mutable=["cache"])

    program = hlo.parse(compiled(setup, step, cache, weights, tokens).as_text())
    assert_cache_is_read_once(program)
    assert not hlo.control_flow(program)


@cases(
    "setup, model, prompts",
    (T4, bundled, 2),
    (H100, scanned, 2),
    (H100_CUDA, bundled, 2),
    (H100_CUDA, scanned, 1),
)
def test_a_step_of_many_samples_reads_their_prompts_once(setup, model, prompts):
    (repeat,) = hlo.control_flow(decode_loop(setup, model(setup), 12, prompts))
    step = repeat.called[-1] + repeat.called[0]
    shared = KEYS // BATCH * prompts

    def holds_keys(results):
        return any(math.prod(x) >= shared and x[-1:] != (CONFIG.vocabulary,) for _, x in results)

    kernels = hlo.kernels(step)
    assert not [kernel for kernel in kernels if holds_keys(kernel.new_results)]
    operands = [shape for k in kernels for x in k.whole_operands for _, shape in x.results]
    reads = [x for x in operands if math.prod(x) == shared and CONFIG.head_dim in x]
    assert len(reads) == 2 * LAYERS, reads


@cases("setup, model", (T4, scanned), (H100, bundled))
def test_the_loop_that_checks_drafts(setup, model):
    assert_cache_is_read_once(decode_loop(setup, model(setup), drafts=4), passes=2)


@cases("setup, window", (T4, RING), (H100, None))
def test_a_beam_step_moves_only_blocks_of_what_was_generated(setup, window):
    job, cache = job_and_cache(bundled(setup, window))
    (tokens, lengths, logits), penalty = start_of(BATCH // 4), np.float32(1)
    search = jax.eval_shape(
        lambda job, logits: beams.start(job.sampler, logits, tokens, lengths, penalty, 4),
        job,
        logits,
    )
    arguments = job.runner, job.sampler, cache, search, lengths, penalty, lengths[0], "xla"
    program = compiled(setup, beams.search_on, *arguments)
    copies, _ = copies_and_reads(hlo.parse(program.as_text()))
    assert not copies


@pytest.mark.parametrize(
    ("is_scanned", "batch", "stored"),
    [(False, 1, "float32"), (True, 1, "bfloat16"), (True, 4, "float32")],
)
def test_a_step_on_an_h100_writes_nothing_of_the_size_of_a_weight(is_scanned, batch, stored):
    model = llamas.UserLlama(CONFIG, jnp.bfloat16, is_scanned)
    (repeat,) = hlo.control_flow(decode_loop(H100_CUDA, model, batch, stored=stored))
    kernels = [kernel for part in repeat.called for kernel in hlo.kernels(part)]
    least = CONFIG.features * CONFIG.kv_heads * CONFIG.head_dim
    results = [shape for k in kernels for _, shape in k.new_results]
    assert max(map(math.prod, results)) < least


def test_how_many_kernels_a_greedy_step_has_on_an_h100():
    def count(layers):
        model = llamas.UserLlama(dataclasses.replace(CONFIG, layers=layers), jnp.bfloat16, False)
        (repeat,) = hlo.control_flow(decode_loop(H100_CUDA, model, 1, stored="bfloat16"))
        return sum(len(hlo.kernels(part)) for part in repeat.called)

    half, whole = count(8), count(16)
    per_layer, rest = (whole - half) / 8, 2 * half - whole
    print(f"{whole} kernels: {per_layer} for each layer, and {rest} more")
    assert per_layer <= 14 and rest <= 18


@cases("setup, batch", (T4, 1), (T4, BATCH), (T4_BFLOAT16, 1), (T4_BFLOAT16, BATCH))
def test_a_t4_reads_the_weights_once_as_stored(setup, batch):
    program = decode_loop(setup, bundled(setup), batch)
    if batch == BATCH:  # one row's keys are as many as a matrix has weights
        assert_cache_is_read_once(program)
    assert not [k for k in hlo.kernels(program) if JOINED_WEIGHTS in dict(k.results).values()]
    mlp, table = (CONFIG.features * n for n in (CONFIG.mlp_features, CONFIG.vocabulary))
    for elements, expected in ((mlp, 3 * LAYERS), (table, 1)):
        copies, reads = copies_and_reads(program, elements)
        assert not copies
        assert len(reads) == expected, reads


@cases("setup, batch", (T4, 8), (H100, 1), (H100, 64), (H100_CUDA, 64))
def test_a_prefill_copies_no_cache_and_holds_few_scores(setup, batch):
    chunk = sizes.chunk_width(CAPACITY, batch)
    (job, cache), (tokens, rows, _) = job_and_cache(bundled(setup), batch), start_of(batch)
    arguments = (job.runner, cache, tokens, rows, rows, chunk, job.info)
    program = compiled(setup, prefill.prefill, *arguments)
    # The inputs and the output of the MLP's gate.
    activations = 3 * batch * chunk * CONFIG.mlp_features * 2
    temporaries = program.memory_analysis().temp_size_in_bytes
    print(f"temporaries {temporaries / 1e6:.0f} MB, of which the MLP's {activations / 1e6:.0f}")
    assert temporaries - activations < 1e9
    copies, _ = copies_and_reads(hlo.parse(program.as_text()), KEYS // BATCH * batch)
    assert not [
        copy for copy in copies if any(CAPACITY in shape[1:-1] for _, shape in copy.results)
    ]
