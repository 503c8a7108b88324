"""transformers and KerasHub as contenders. Each function gives `None` if its peer is missing."""

import functools
import importlib.util
import os
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

import flax_cached_attn as fca
from benchmarks.harness import GPT2, on_cpu


@functools.cache
def ours(name: str) -> fca.TextModel:
    return fca.TextModel.load(name)


@functools.cache
def _transformers_model(name: str, dtype: str | None = None) -> Any:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    dtype = getattr(torch, dtype or str(ours(name).model.dtype))
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    model.generation_config.eos_token_id = None
    return model.to("cpu" if on_cpu() else "cuda").eval()


def transformers(
    name: str,
    prompts: np.ndarray,
    new: int,
    draft: str | None = None,
    dtype: str | None = None,
    compiled: bool = False,
    **options: Any,
) -> Callable[[], Any] | None:
    """Its growing cache; if `compiled` or on a GPU, its static cache and a compiled step."""
    if importlib.util.find_spec("transformers") is None or jax.default_backend() == "tpu":
        return None
    import torch
    from transformers import CompileConfig

    model = _transformers_model(name, dtype)
    if draft:
        options["assistant_model"] = _transformers_model(draft)
    elif not on_cpu():
        options["cache_implementation"] = "static"
    elif compiled:
        config = CompileConfig(mode="default")
        config._compile_all_devices = True  # or it compiles only on an accelerator
        options |= {"cache_implementation": "static", "compile_config": config}
    ids = torch.tensor(prompts, dtype=torch.long, device=model.device)
    options |= {"attention_mask": torch.ones_like(ids), "do_sample": False, "pad_token_id": 0}

    @torch.inference_mode()
    def run() -> np.ndarray:
        tokens = model.generate(ids, max_new_tokens=new, **options).cpu().numpy()
        assert tokens.shape[1] == ids.shape[1] + new
        return tokens

    return run


@functools.cache
def _keras_model(name: str, dtype: str | None) -> Any:
    """The same shapes with random weights, which cost the same."""
    os.environ["KERAS_BACKEND"] = "jax"
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    from keras_hub import models

    config = ours(name).model.config
    sizes = {
        "vocabulary_size": config.vocabulary,
        "num_layers": config.layers,
        "hidden_dim": config.features,
        "intermediate_dim": config.mlp_features,
        "dtype": dtype or str(ours(name).model.dtype),
    }
    if name == GPT2:
        backbone = models.GPT2Backbone(num_heads=config.heads, dropout=0, **sizes)
        model = models.GPT2CausalLM(backbone, preprocessor=None)
    else:
        heads = {"num_query_heads": config.heads, "num_key_value_heads": config.kv_heads}
        backbone = models.LlamaBackbone(tie_word_embeddings=config.tied, **heads, **sizes)
        model = models.LlamaCausalLM(backbone, preprocessor=None)
    model.compile(sampler="greedy")
    return model


def keras_hub(
    name: str, prompts: np.ndarray, new: int, dtype: str | None = None
) -> Callable[[], Any] | None:
    if importlib.util.find_spec("keras_hub") is None:
        return None
    model, room = _keras_model(name, dtype), ((0, 0), (0, new))
    inputs = {
        "token_ids": np.pad(prompts, room).astype(np.int32),
        "padding_mask": np.pad(np.ones_like(prompts, bool), room),
    }
    return lambda: model.generate(inputs, stop_token_ids=None)
