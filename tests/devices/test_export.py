"""Programs lower for accelerators with nothing that ties them to this host."""

import re

import jax
import numpy as np
import pytest

import flax_cached_attn as fca
from flax_cached_attn.decoding import sizes
from tests.toys import close, feed, ids, rows, toy

MODEL, VARIABLES = toy(limit=None, windows=(None, 4), cache_dtype="int8")
SAMPLING = {"top_p": 0.9, "top_k": 5, "key": jax.random.key(0), "eos_id": 1}


def one_pass(variables, tokens, model=MODEL):
    return feed(model, variables, fca.init_cache(model, variables, tokens, max_length=2048), tokens)


PROGRAMS = {
    "prefill": (one_pass, 600),
    "decode": (one_pass, 1),
    "generate": (lambda v, tokens: fca.generate(MODEL, v, tokens, 300, **SAMPLING), 5),
    "draft": (
        lambda v, tokens: fca.generate(MODEL, v, tokens, 9, draft=fca.Draft(MODEL, v), **SAMPLING),
        5,
    ),
    "lookup": (lambda v, tokens: fca.generate(MODEL, v, tokens, 9, draft=fca.PromptLookup()), 5),
    "beams": (lambda v, tokens: fca.beam_search(MODEL, v, tokens, 9), 5),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", PROGRAMS)
def test_export_for_cuda_and_tpu(name, monkeypatch):
    monkeypatch.setattr(sizes, "on_accelerator", lambda: True)
    monkeypatch.setattr(sizes, "cost_follows_length", lambda backend: False)
    program, time = PROGRAMS[name]
    exported = jax.export.export(
        jax.jit(lambda *args: jax.tree.leaves(program(*args))), platforms=("cuda", "tpu")
    )(VARIABLES, ids(2, time))
    text = exported.mlir_module()
    assert not re.search(r"custom_call @\S*(callback|fca_)", text)
    assert ("stablehlo.while" in text) == (name != "decode")


@pytest.mark.slow
@pytest.mark.parametrize("time", [1, 600])
def test_pallas_lowers_for_tpu(time):
    program = jax.jit(lambda v, tokens: one_pass(v, tokens, MODEL.clone(backend="pallas")))
    exported = jax.export.export(program, platforms=("tpu",))(VARIABLES, ids(2, time))
    assert "tpu_custom_call" in exported.mlir_module()


@pytest.mark.slow
def test_an_exported_generation_runs():
    model, variables = toy()
    exported = jax.export.export(
        jax.jit(lambda tokens: fca.generate(model, variables, tokens, 8).tokens)
    )
    tokens = exported(ids(2, 5)).call(ids(2, 5))
    assert np.asarray(tokens).tolist() == rows(fca.generate(model, variables, ids(2, 5), 8))


def test_a_pass_exports_with_a_symbolic_batch():
    model, variables = toy(max_length=8)

    def prefill(tokens):
        return feed(
            model, variables, fca.init_cache(model, variables, tokens, max_length=8), tokens
        )[0]

    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, 5"), np.int32)
    close(jax.export.export(jax.jit(prefill))(shape).call(ids(3, 5)), prefill(ids(3, 5)))
