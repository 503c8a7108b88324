"""On a GPU, the attention kernel does a step's writes. Here that kernel is emulated."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_cached_attn as fca
from flax_cached_attn.fusion.stages import fused
from flax_cached_attn.kernels import copies, dispatch
from flax_cached_attn.kernels.call import Call, Stored
from tests.kernels import emulation
from tests.toys import VOCABULARY, close, ids, noise, random_variables, rows

pytestmark = pytest.mark.skipif(
    not emulation.IS_POSSIBLE or jax.default_backend() != "cpu",
    reason="needs Linux on x86-64, a C++ compiler and no GPU",
)


@pytest.fixture(scope="module")
def _launches():
    launches = []

    def launch(*arguments, updated, **sizes):
        launches.append(updated)
        return emulation.launch(*arguments, updated=updated, **sizes)

    with emulation.a_gpu(launch), pytest.MonkeyPatch.context() as patch:
        patch.setattr(emulation.trial, "_failure", lambda gpu, variant: None)
        yield launches


@pytest.fixture
def launches(_launches):
    """For each kernel that is lowered, how many arrays it writes."""
    _launches.clear()
    return _launches


def model(backend, **options):
    def layer():
        fields = {"num_kv_heads": 2, "rope": fca.Rotary(), "backend": backend, **options}
        return [nn.RMSNorm(), fca.SelfAttention(4, decode=True, **fields)]

    return nn.Sequential([nn.Embed(VOCABULARY, 64), *layer(), *layer(), nn.Dense(VOCABULARY)])


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "arrays"), [({}, 2), ({"window": 6}, 2), ({"cache_dtype": "int8"}, 4)], ids=str
)
@pytest.mark.parametrize("draft", [None, fca.PromptLookup()], ids=["plain", "drafts"])
def test_generation_equals_that_with_the_reference_kernel(launches, options, arrays, draft):
    ours, reference = model("auto", **options), model("reference", **options)
    variables, prompts = random_variables(ours, ids(1, 1)), [ids(20).tolist(), [3]]
    expected = fca.generate(reference, variables, prompts, 12, draft=draft, eos_id=5)
    found = fca.generate(ours, variables, prompts, 12, draft=draft, eos_id=5)
    assert rows(found) == rows(expected)
    close(found.logprobs, expected.logprobs, 1e-3)
    assert arrays in launches


@pytest.mark.slow
def test_a_beam_search_does_too(launches):
    variables, prompts = random_variables(model("auto"), ids(1, 1)), [ids(20).tolist(), [3]]
    expected = fca.beam_search(model("reference"), variables, prompts, 8, num_beams=3)
    found = fca.beam_search(model("auto"), variables, prompts, 8, num_beams=3)
    np.testing.assert_array_equal(found.tokens, expected.tokens)
    assert 2 in launches


def written_and_attended(backend, change, key, value, new, query, offsets, lengths):
    own = {"offsets": offsets + 1} if change == "other offsets" else {}
    own |= {"lengths": lengths * 0} if change == "other lengths" else {}
    places = {"offsets": offsets, "lengths": lengths}
    key, value = (
        copies.write(x, new + i, **(places | own), wrap=True, backend="xla")
        for i, x in enumerate((key, value))
    )
    early = key.sum() if change == "an earlier reader" else 0
    value = key if change == "values that are the keys" else value
    call = Call(query=query, key=Stored(key), value=Stored(value), **places)
    return dispatch.attend(call, backend), key, value, early


@pytest.mark.parametrize(
    "change",
    [
        None,
        "other offsets",
        "other lengths",
        "an earlier reader",
        "values that are the keys",
    ],
)
def test_only_writes_that_belong_to_the_call_are_left_to_it(launches, change):
    arrays = [noise(2, n, 2, 16, seed=i) for i, n in enumerate((12, 12, 2, 2))]
    arrays = [*map(jnp.asarray, (*arrays, np.int32([9, 0]), np.int32([2, 1])))]
    found = jax.jit(lambda *x: fused(lambda: written_and_attended("auto", change, *x), "auto"))
    found = found(*arrays)
    assert set(launches) == {0 if change else 2}
    expected = written_and_attended("reference", change, *arrays)
    for ours, theirs in zip(found, expected, strict=True):
        close(ours[0] if np.ndim(ours) else ours, theirs[0] if np.ndim(ours) else theirs)
