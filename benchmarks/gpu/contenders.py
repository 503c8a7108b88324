"""What is timed. Each contender yields its works, and has a process of its own."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import flax_cached_attn as fca
from benchmarks import llamas
from flax_cached_attn.kernels import dispatch
from flax_cached_attn.kernels.call import Call, Stored
from flax_cached_attn.kernels.lowering import Target
from flax_cached_attn.models.decoder import Config, Decoder


@dataclasses.dataclass(frozen=True)
class Work:
    """`prepare` gives a function, each call of which does `amount` of `unit`."""

    name: str
    prepare: Callable[[], Callable[[], Any]]
    amount: float
    unit: str


@dataclasses.dataclass(frozen=True)
class Setup:
    """The sizes for a GPU, or with `small`, sizes that show on a CPU that everything runs."""

    small: bool
    dtype: str

    @classmethod
    def here(cls) -> "Setup":
        target = Target.default()
        return cls(target.platform == "cpu", "bfloat16" if target.capability >= 8 else "float16")

    @property
    def config(self) -> Config:
        return llamas.TINY if self.small else llamas.LLAMA_1B

    def size(self, full: int) -> int:
        return max(full // 64, min(full, 2)) if self.small else full

    def generations(self) -> Iterator[tuple[str, np.ndarray, int]]:
        """The name, the prompts and the number of new tokens of each."""
        for name, shape, new in [
            ("decode, batch 1", (1, 16), 128),
            ("decode, batch 32", (32, 16), 128),
            ("prefill 1 x 512", (1, 512), 1),
            ("prefill 8 x 2,048", (8, 2048), 1),
            ("256 tokens after 8 x 2,048", (8, 2048), 256),
        ]:
            random = np.random.default_rng(0)
            prompts = random.integers(0, self.config.vocabulary, [self.size(n) for n in shape])
            yield name, prompts.astype(np.int32), self.size(new)


def _generations(setup: Setup, prepare: Callable[[np.ndarray, int], Any]) -> Iterator[Work]:
    for name, prompts, new in setup.generations():
        tokens = prompts.size if new == 1 else len(prompts) * new
        yield Work(name, functools.partial(prepare, prompts, new), tokens, "tokens/s")


def bundled(setup: Setup, backend: str) -> Iterator[Work]:
    model = Decoder(setup.config, jnp.dtype(setup.dtype))
    variables = llamas.random_weights(model)
    return _ours(setup, functools.partial(fca.generate, model.clone(backend=backend), variables))


def user(setup: Setup, scanned: bool, backend: str = "auto") -> Iterator[Work]:
    model = llamas.UserLlama(setup.config, jnp.dtype(setup.dtype), scanned)
    variables, model = llamas.random_weights(model), model.clone(options=(("backend", backend),))
    return _ours(setup, functools.partial(fca.generate, model, variables))


def user_in_nnx(setup: Setup) -> Iterator[Work]:
    """Scanned, and in mixed precision: its weights are float32, as Flax makes them."""
    model = llamas.random_nnx_llama(setup.config, jnp.dtype(setup.dtype), True, jnp.float32)
    return _ours(setup, functools.partial(fca.generate, model))


def user_under_jit(setup: Setup) -> Iterator[Work]:
    """Like a compiled forward pass of torch, it checks no arguments on the host."""
    model = llamas.UserLlama(setup.config, jnp.dtype(setup.dtype))
    generate = jax.jit(functools.partial(fca.generate, model), static_argnums=2)
    return _prefills(_ours(setup, functools.partial(generate, llamas.random_weights(model))))


def _ours(setup: Setup, generate: Callable[[np.ndarray, int], fca.Generation]) -> Iterator[Work]:
    def run(prompts: np.ndarray, new: int) -> None:
        tokens, lengths = jax.device_get([(out := generate(prompts, new)).tokens, out.lengths])
        assert tokens.shape[1] == lengths.min() == new

    return _generations(setup, lambda *request: functools.partial(run, *request))


def _prefills(works: Iterator[Work]) -> Iterator[Work]:
    return (work for work in works if work.name.startswith("prefill"))


def transformers(setup: Setup, compiles_prefill: bool) -> Iterator[Work]:
    """`generate` with a static cache, which compiles its step but not its prefill."""
    import torch
    from transformers import AutoModelForCausalLM, CompileConfig, LlamaConfig, logging

    logging.set_verbosity_error()
    config = LlamaConfig(
        vocab_size=setup.config.vocabulary,
        hidden_size=setup.config.features,
        intermediate_size=setup.config.mlp_features,
        num_hidden_layers=setup.config.layers,
        num_attention_heads=setup.config.heads,
        num_key_value_heads=setup.config.kv_heads,
        max_position_embeddings=setup.config.positions,
        tie_word_embeddings=True,
        eos_token_id=None,
    )
    with torch.device("cpu" if setup.small else "cuda"):
        model = AutoModelForCausalLM.from_config(config, dtype=getattr(torch, setup.dtype)).eval()
    static = {"cache_implementation": "static", "compile_config": CompileConfig(dynamic=False)}
    forward = torch.compile(model.forward, dynamic=False, disable=setup.small)

    @torch.no_grad()
    def run(prompts: np.ndarray, new: int) -> None:
        ids = torch.tensor(prompts, dtype=torch.long, device=model.device)
        if compiles_prefill:
            forward(ids, use_cache=True, logits_to_keep=1).logits.argmax(-1).cpu()
            return
        options = {"do_sample": False, "pad_token_id": 0, "max_new_tokens": new}
        tokens = model.generate(ids, attention_mask=torch.ones_like(ids), **options, **static)
        assert tokens.cpu().shape[1] == ids.shape[1] + new

    works = _generations(setup, lambda *request: functools.partial(run, *request))
    return _prefills(works) if compiles_prefill else works


def _noise(dtype: Any, *shape: int) -> jax.Array:
    return jax.random.normal(jax.random.key(0), shape, dtype)


def limits(setup: Setup) -> Iterator[Work]:
    side, repeats = setup.size(8192), 20

    def repeated(function: Callable[[Any], Any], *shape: int) -> Callable[[], Any]:
        compiled, x = jax.jit(function), _noise(setup.dtype, *shape)
        return lambda: [compiled(x) for _ in range(repeats)]

    read = functools.partial(repeated, lambda x: x.max(-1), 16 * side, side)
    yield Work("memory, read", read, repeats * 32 * side**2 / 1e9, "GB/s")
    multiply = functools.partial(repeated, lambda x: x @ x, side, side)
    yield Work("matrix product", multiply, repeats * 2 * side**3 / 1e12, "TFLOP/s")


def attention(setup: Setup, backend: str) -> Iterator[Work]:
    """Attention alone at the model's shapes, over enough caches that none stays in the L2."""
    config, batch, capacity, layers = setup.config, setup.size(8), setup.size(8192), 4
    repeats = 2 if setup.small else 25
    query_shape, key_shape = ((n, config.head_dim) for n in (config.heads, config.kv_heads))

    def looped(step: Callable[[Any, Any], Any], caches: list[Any], x: Any) -> Callable[[], Any]:
        def once(_: Any, carry: tuple[list[Any], Any]) -> tuple[list[Any], Any]:
            kept, x = [], carry[1]
            for cache in carry[0]:
                cache, x = step(cache, x)
                kept.append(cache)
            return kept, x

        run = jax.jit(lambda carry: jax.lax.fori_loop(0, repeats, once, carry), donate_argnums=0)
        state = [(caches, x)]

        def call() -> Any:
            state[0] = run(state[0])
            return state[0]

        return call

    def steps(time: int, stored: str, as_layer: bool) -> Callable[[], Any]:
        dtype = stored if stored == "float32" else setup.dtype
        layer = fca.CachedAttention(True, capacity, cache_dtype=stored, backend=backend)
        past = _noise(dtype, batch, capacity - time, *key_shape)
        fill = functools.partial(layer.clone(backend="xla").apply, mutable=["cache"])
        full = jax.jit(lambda x: fill({}, x, x, x)[1]["cache"])(past)

        def layer_step(cache: Any, x: Any) -> tuple[Any, Any]:
            new = x[:, :, : config.kv_heads]
            x, state = layer.apply({"cache": cache}, x, new, new, mutable=["cache"])
            return fca.rewind(state["cache"], time), x

        def kernel_step(cache: Any, x: Any) -> tuple[Any, Any]:
            key, value = (Stored(cache[f"cached_{n}"], cache.get(f"{n}_scale")) for n in _PARTS)
            rows = {"offsets": cache["cache_index"], "lengths": jnp.full(batch, time, jnp.int32)}
            call = Call(query=x, key=key, value=value, scale=config.head_dim**-0.5, **rows)
            return cache, dispatch.attend(call, backend)

        caches = [jax.tree.map(jnp.copy, full) for _ in range(layers)]
        x = _noise(dtype, batch, time, *query_shape)
        return looped(layer_step if as_layer else kernel_step, caches, x)

    def prefill(offset: int, time: int) -> Callable[[], Any]:
        def step(cache: Any, x: Any) -> tuple[Any, Any]:
            key, value = map(Stored, cache[:2])
            rows = {"offsets": cache[2], "lengths": cache[3], "scale": config.head_dim**-0.5}
            return cache, dispatch.attend(Call(query=x, key=key, value=value, **rows), backend)

        cache = [_noise(setup.dtype, batch, 2 * time, *key_shape) for _ in _PARTS]
        cache += [jnp.full(batch, n, jnp.int32) for n in (offset, time)]
        return looped(step, [cache], _noise(setup.dtype, batch, time, *query_shape))

    vectors = 2 * repeats * layers * batch * capacity * config.kv_heads / 1e9
    for name, time, stored, as_layer in [
        ("attention, a step", 1, setup.dtype, False),
        ("attention, a step with its writes", 1, setup.dtype, True),
        ("attention, a 5-token draft check", 5, setup.dtype, False),
        ("attention, an int8 step", 1, "int8", False),
        ("attention, a float32 step", 1, "float32", False),
    ]:
        size = config.head_dim * jnp.dtype(stored).itemsize + 4 * (stored == "int8")
        yield Work(name, functools.partial(steps, time, stored, as_layer), vectors * size, "GB/s")
    time = setup.size(1024)
    for name, offset in [("attention, a first chunk", 0), ("attention, a second chunk", time)]:
        pairs = repeats * batch * config.heads * time * (offset + time / 2)
        amount = 4 * pairs * config.head_dim / 1e12
        yield Work(name, functools.partial(prefill, offset, time), amount, "TFLOP/s")


_PARTS = ("key", "value")
CONTENDERS: dict[str, Callable[[Setup], Iterator[Work]]] = {
    "bundled-xla": functools.partial(bundled, backend="xla"),
    "transformers": functools.partial(transformers, compiles_prefill=False),
    "user": functools.partial(user, scanned=False),
    "user-scanned": functools.partial(user, scanned=True),
    "user-nnx-float32": user_in_nnx,
    "user-jit": user_under_jit,
    "bundled-cuda": functools.partial(bundled, backend="cuda"),
    "bundled-cudnn": functools.partial(bundled, backend="cudnn"),
    "transformers-compiled-prefill": functools.partial(transformers, compiles_prefill=True),
    "limits": limits,
    **{name: functools.partial(attention, backend=name) for name in ("cuda", "xla", "cudnn")},
}
