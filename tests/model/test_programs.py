"""Which compiled program a call may reuse, and how many are kept."""

import array
import dataclasses
import functools
import gc
import importlib
import logging
import os
import site
import types
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_cached_attn as fca
from flax_cached_attn.core.code import is_installed
from flax_cached_attn.core.fingerprint import fingerprint
from flax_cached_attn.core.trees import PackedTree
from flax_cached_attn.model import programs
from tests.toys import Constant, compilations, constant, rows

FLAT = constant(np.zeros(8))
TOKEN = 0


@dataclasses.dataclass
class Base:
    name: str = "base"


class Config(Base):
    def __init__(self, token):
        self.token = token


class Force:
    def __init__(self, token):
        self.token = token

    def __call__(self, logits):
        return logits.at[..., self.token].add(9)


class Slotted:
    __slots__ = ("token",)

    def __init__(self, token):
        self.token = token


class AlwaysEqual(Force):
    def __eq__(self, other):
        return True

    def __hash__(self):
        return 0


class Configured(Constant):
    config: Any = None

    def __call__(self, tokens):
        return Force(self.config.token)(super().__call__(tokens))


def first_token(*pair, **options):
    return rows(fca.generate(*pair, [[0]], 1, **options))[0][0]


def in_a_cycle(token):
    config = Config(token)
    config.others = [config, logging.getLogger(__name__)]
    return config


HOLDERS = {
    "a dataclass's subclass": Config,
    "slots": Slotted,
    "its own ==": AlwaysEqual,
    "a namespace": lambda n: types.SimpleNamespace(token=n),
    "a cycle": in_a_cycle,
    "a closure": lambda n: lambda: n,
    "a closure of a closure": lambda n: (lambda f: lambda: f())(lambda: n),
    "a default": lambda n: lambda token=n: token,
    "a keyword default": lambda n: lambda *, token=n: token,
    "a partial": lambda n: functools.partial(max, n),
    "a bound method": lambda n: Force(n).__call__,
    "a built-in method": lambda n: {"token": n}.get,
    "a pytree's static part": lambda n: jax.tree.structure(jax.tree_util.Partial(lambda: n)),
    "a NumPy array": lambda n: np.full(3, n),
    "Python's array": lambda n: array.array("i", [n]),
    "a set": lambda n: {n},
    "a module's field": lambda n: Configured(Config(n)),
    "a bound module": lambda n: nn.Dense(1).bind({"params": {"bias": np.full(1, n)}}),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_a_fingerprint_follows_what_a_value_holds(holder):
    make = HOLDERS[holder]
    assert fingerprint(make(3)) == fingerprint(make(3)) != fingerprint(make(6))
    assert hash(fingerprint(make(3))) == hash(fingerprint(make(3)))


def test_what_python_calls_equal_may_trace_differently():
    dense = nn.Dense(1)
    values = [1, 1.0, True, np.int32(1), 0.0, -0.0, [1], (1,), [True], [dense, dense]]
    values.append([nn.Dense(1), nn.Dense(1)])
    assert len({fingerprint(value) for value in values}) == len(values)


def test_a_class_attribute_counts(monkeypatch):
    before = fingerprint(Config(0))
    monkeypatch.setattr(Base, "name", "changed")
    assert fingerprint(Config(0)) != before


def test_a_config_that_sets_attributes_of_its_own():
    assert [first_token(Configured(Config(n)), FLAT[1]) for n in (3, 6)] == [3, 6]


def test_a_processor_that_is_changed_between_calls():
    force = Force(3)
    assert first_token(*FLAT, processors=[force]) == 3
    force.token = 6
    assert first_token(*FLAT, processors=[force]) == 6


def test_a_lambda_that_reads_a_scripts_variable(monkeypatch):
    for token in (3, 6):
        monkeypatch.setitem(globals(), "TOKEN", token)
        assert first_token(*FLAT, processors=[lambda x: x.at[:, TOKEN].add(9)]) == token


INSTALLED = """
import types
TOKEN, TABLE, settings = 3, {"token": 3}, types.SimpleNamespace(token=3)
def _token(): return TOKEN
def by_global(x): return x.at[:, _token()].add(9)
def by_item(x): return x.at[:, TABLE["token"]].add(9)
def by_attribute(x): return x.at[:, settings.token].add(9)
class Helper:
    def __call__(self, x): return self.apply(x)
    def apply(self, x): return by_global(x)
by_method = Helper()
"""


@pytest.mark.parametrize("name", ["by_global", "by_item", "by_attribute", "by_method"])
def test_a_changed_setting_of_an_installed_library(name, tmp_path, monkeypatch):
    (tmp_path / f"installed_{name}.py").write_text(INSTALLED)
    monkeypatch.setattr(site, "USER_SITE", str(tmp_path))
    monkeypatch.syspath_prepend(tmp_path)
    library = importlib.import_module(f"installed_{name}")
    assert is_installed(library.__name__)
    function = getattr(library, name)
    for token in (3, 6):
        library.TOKEN = library.TABLE["token"] = library.settings.token = token
        assert first_token(*FLAT, processors=[lambda x: function(x)]) == token


def test_a_changed_flag_of_a_module_that_a_closure_holds(monkeypatch):
    from absl import flags

    monkeypatch.setattr(flags, "FLAGS", flags.FlagValues())
    flags.DEFINE_integer("token", 3, "", flag_values=flags.FLAGS)
    flags.FLAGS.mark_as_parsed()
    for flags.FLAGS.token in (3, 6):
        found = first_token(*FLAT, processors=[lambda x: x.at[:, flags.FLAGS.token].add(9)])
        assert found == flags.FLAGS.token


def test_a_lambda_that_reads_the_environment(monkeypatch):
    for token in (3, 6):
        monkeypatch.setenv("TOKEN", str(token))
        assert (
            first_token(*FLAT, processors=[lambda x: Force(int(os.environ["TOKEN"]))(x)]) == token
        )


def test_a_change_under_a_stream_spoils_no_later_call():
    tokens = fca.stream(*FLAT, [[0]], 1, processors=[force := Force(4)])
    force.token = 5
    assert [column.tolist() for column in tokens] == [[5]]
    assert first_token(*FLAT, processors=[Force(4)]) == 4


def test_an_object_that_a_streams_reader_keeps_changing_compiles_once():
    force = Force(7)
    force.read = []
    with compilations() as names:
        for column in fca.stream(*FLAT, [[0]], 12, processors=[force]):
            force.read.append(int(column[0]))
    assert force.read == [7] * 12 and names.count("jit(decode)") == 1


def test_interceptors_count_where_the_call_is_made():
    def prefer_two(call, args, kwargs, context):
        output = call(*args, **kwargs)
        return Force(2)(output) if isinstance(context.module, Constant) else output

    assert first_token(*FLAT) == 0
    with nn.intercept_methods(prefer_two):
        inside = fca.stream(*FLAT, [[0]], 1)
    assert next(inside).tolist() == [2] and first_token(*FLAT) == 0
    with nn.intercept_methods(prefer_two):
        assert first_token(*FLAT) == 2


def test_equal_lambdas_share_a_program_even_if_tracing_leaves_a_mark():
    traces = []

    def run():
        return first_token(
            *FLAT, method=lambda m, x: m(x), processors=[lambda x: traces.append(1) or Force(3)(x)]
        )

    run()
    with compilations() as names:
        assert {run() for _ in range(100)} == {3}
    assert names == [] and len(traces) == 1


@pytest.mark.slow
def test_the_oldest_programs_are_freed():
    def executables():
        gc.collect()
        return len(jax.devices()[0].client.live_executables())

    shift = programs.program()(lambda packed, x: packed.unpack()(x))
    before, x = executables(), np.zeros(64)
    for token in range(2 * programs.MAX_VARIANTS):
        assert np.argmax(np.asarray(shift(PackedTree.pack(Force(token)), x))) == token
    assert executables() - before <= programs.MAX_VARIANTS


@pytest.mark.slow
def test_a_new_max_new_tokens_compiles_nothing():
    fca.generate(*FLAT, [[0]], 2)
    fca.beam_search(*FLAT, [[0]], 2, num_beams=1)
    with compilations() as names:
        assert fca.generate(*FLAT, [[0]], 101).tokens.shape == (1, 101)
        assert fca.beam_search(*FLAT, [[0]], 102, num_beams=1).tokens.shape == (1, 1, 102)
    assert names == []


def aligned(values):
    """JAX on a CPU uses such an array's memory without a copy."""
    memory = np.zeros(values.nbytes + 64, np.uint8)
    first = -memory.ctypes.data % 64
    array = memory[first : first + values.nbytes].view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def test_numpy_arguments_may_be_overwritten_once_the_call_returns():
    table, bias = aligned(np.eye(8, dtype=np.float32)[[1] * 8]), aligned(np.zeros(8, np.float32))
    tokens = fca.stream(
        Constant(),
        {"params": {"table": table}},
        [[0]],
        1,
        method=lambda model, x, bias: model(x) + jnp.reshape(bias, (1, 1, 8)),
        model_kwargs={"bias": bias},
    )
    table[:, 2], bias[3] = 5, 9
    assert next(tokens).tolist() == [1]
