"""Seeded results that every release must give again.

`released.json` was recorded by running this file on commit 196e9ef, and never changes.
"""

import json
from pathlib import Path

import jax
import numpy as np

import flax_cached_attn as fca

HERE = Path(__file__).parent
PROMPTS = [[3], [5, 0, 6, 5, 0]]


def results():
    pair = fca.models.load(HERE / "checkpoints/llama", "float32")
    sampling = {"key": jax.random.key(7), "temperature": [0.3, 1.5], "top_k": 9, "top_p": 0.95}
    cases = {
        "samples": {"num_samples": 2, "repetition_penalty": 1.2, "eos_id": [1, 2]},
        "lookup": {"draft": fca.PromptLookup(3), "top_k": 2},
        "draft": {"draft": fca.Draft(pair[0], jax.tree.map(lambda x: 0.8 * x, pair[1]), 3)},
    }
    for name, options in cases.items():
        out = fca.generate(*pair, PROMPTS, 24, **sampling | options)
        yield name, np.asarray(out.tokens).tolist()


if __name__ == "__main__":
    (HERE / "released.json").write_text(json.dumps(dict(results())) + "\n")
