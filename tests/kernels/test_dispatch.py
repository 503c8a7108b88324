"""A backend is given only what it declares."""

import dataclasses
import types

import jax
import numpy as np
import pytest

from flax_cached_attn.kernels import cuda, dispatch
from flax_cached_attn.kernels.call import Call
from flax_cached_attn.kernels.lowering import Target
from tests.kernels.test_conformance import CASES, build


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, kw_only=True)
class LaterCall(Call):
    gates: object = None
    dilation: int = dataclasses.field(default=1, metadata={"static": True})


@pytest.mark.parametrize("backend", ["auto", *dispatch.BACKENDS])
@pytest.mark.parametrize("field", ["gates", "dilation"])
def test_a_new_field_is_refused_by_name(backend, field):
    call, _ = build(CASES["half ring"])
    assert LaterCall(**vars(call)).features() == call.features() == {"scale", "window"}
    with pytest.raises(ValueError, match=f"cannot serve this call: it takes no `{field}`"):
        dispatch.attend(LaterCall(**vars(call), **{field: 2}), backend)


@pytest.mark.parametrize(
    ("field", "shape"),
    [("bias", (4, 4)), ("bias", (1, 5)), ("sinks", (2,))],
)
def test_a_field_that_does_not_fit_is_refused(field, shape):
    call, _ = build(CASES["half ring"])
    with pytest.raises(ValueError, match=f"`{field}`"):
        dispatch.attend(dataclasses.replace(call, **{field: np.zeros(shape)}))


def test_a_refusal_uses_the_names_of_a_layers_fields():
    call, _ = build(CASES["half int8"])
    with pytest.raises(ValueError, match="no `logit_softcap` and no int8 cache"):
        dispatch.attend(dataclasses.replace(call, softcap=3.0), "cudnn")


@pytest.mark.parametrize(
    ("platform", "capability", "following"),
    [
        ("cpu", None, {"auto", "xla", "native"}),
        ("cuda", "7.5", {"cuda"}),
        ("cuda", "8.0", {"auto", "cuda"}),
        ("accelerator", None, {"pallas"}),
    ],
)
def test_whose_cost_follows_the_filled_length(monkeypatch, platform, capability, following):
    gpu = capability and types.SimpleNamespace(compute_capability=capability)
    monkeypatch.setattr(Target, "default", lambda: Target(platform, True, gpu))
    monkeypatch.setattr(cuda.launch, "library", lambda: None)
    assert set(filter(dispatch.cost_follows_length, ["auto", *dispatch.BACKENDS])) == following
