"""A token of SmolLM2-135M with Qwix's LoRA of rank 16 on every projection, and without."""

import functools
import time
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import qwix
from flax import traverse_util

import flax_cached_attn as fca
from benchmarks.checkpoints import SMOL, load, random_prompts
from benchmarks.harness import Report, Seconds, size, speedup

TABLE, PLAIN, ADAPTED, NEW = "LoRA", "Without", "Unmerged", size(100, 2)


def _with_adapters(model: Any, variables: Any) -> tuple[Any, Any]:
    """The adapters are float32, as in training."""
    model = qwix.apply_lora_to_model(model, qwix.LoraProvider(module_path=".*", rank=16, alpha=32))
    shapes = jax.eval_shape(model.init, jax.random.key(0), random_prompts(1, 1))["params"]
    params, draw = traverse_util.flatten_dict(variables["params"]), np.random.default_rng(0)
    for path, leaf in traverse_util.flatten_dict(shapes).items():
        if path not in params:
            params[path] = jnp.asarray(0.01 * draw.standard_normal(leaf.shape, np.float32))
    return model, {"params": traverse_util.unflatten_dict(params)}


def _tokens(model: Any, variables: Any, batch: int) -> Seconds:
    """The time of `NEW` tokens: that of a call for so many more, less that of a call for 2."""
    times = []
    for new in (2, 2 + NEW):
        began = time.perf_counter()
        jax.block_until_ready(fca.generate(model, variables, random_prompts(batch, 8), new))
        times.append(time.perf_counter() - began)
    return Seconds(times[1] - times[0])


def unmerged(report: Report) -> None:
    for column, batch, options in (
        ("A token", 1, {}),
        ("A token, batch 8", 8, {}),
        ("A token, int8 weights", 1, {"weights": "int8"}),
    ):
        text = load(SMOL, **options)
        models = {PLAIN: (text.model, text.variables)}
        models[ADAPTED] = _with_adapters(*models[PLAIN])
        runs = {name: functools.partial(_tokens, *pair, batch) for name, pair in models.items()}
        timings = report.race(runs, rounds=11, seconds=20)
        report.times(TABLE, column, timings, "ms", per=NEW)
        if column == "A token":
            ratio = speedup(timings, PLAIN, ADAPTED)
            report.target("A token with an unmerged LoRA, over one without", ratio, at_most=1.2)


CASES = (unmerged,)
