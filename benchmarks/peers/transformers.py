"""transformers' `generate`, its two ways of serving many requests, scores, and a training step."""

import functools
import importlib.util
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from benchmarks import checkpoints
from benchmarks.harness import Contender, Prepared, on_cpu

Prompts = Sequence[Sequence[int]]


def _if_installed(prepare: Callable[[], Callable[[], Any]]) -> Contender:
    usable = importlib.util.find_spec("transformers") and jax.default_backend() != "tpu"
    return Prepared(prepare) if usable else None


@functools.cache
def _model(name: str, dtype: str = "float32") -> Any:
    import torch
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    path, kind = checkpoints.folder(name), getattr(torch, dtype)
    model = transformers.AutoModelForCausalLM.from_pretrained(path, dtype=kind)
    model.generation_config.eos_token_id = None
    return model.to("cpu" if on_cpu() else "cuda").eval()


def _generate(model: Any, prompts: Prompts, new: int, **options: Any) -> None:
    import torch

    longest = max(map(len, prompts))
    padded = [[-1] * (longest - len(prompt)) + list(prompt) for prompt in prompts]
    ids = torch.tensor(padded, dtype=torch.long, device=model.device)
    options |= {"attention_mask": (ids >= 0).long(), "do_sample": False, "pad_token_id": 0}
    with torch.inference_mode():
        tokens = model.generate(ids.clamp(min=0), max_new_tokens=new, **options).cpu()
    assert tokens.shape[1] == longest + new


def generating(
    name: str,
    prompts: np.ndarray,
    new: int,
    dtype: str = "float32",
    compiled: bool = False,
    **options: Any,
) -> Contender:
    """With its growing cache; if `compiled` or on a GPU, its static cache and a compiled step."""

    def prepare() -> Callable[[], None]:
        from transformers import CompileConfig

        if is_static := compiled or not on_cpu():
            options["cache_implementation"] = "static"
        if compiled and on_cpu():
            options["compile_config"] = CompileConfig(mode="default", dynamic=False)
            options["compile_config"]._compile_all_devices = True  # or only on an accelerator
        run = functools.partial(_generate, _model(name, dtype), prompts.tolist(), **options)
        run(new if is_static else min(new, 4))
        return functools.partial(run, new)

    return _if_installed(prepare)


def scoring(name: str, texts: np.ndarray, last: int, dtype: str) -> Contender:
    """The log-probabilities of each text's `last` tokens, from one pass with only their logits."""

    def run() -> Any:
        import torch

        model = _model(name, dtype)
        ids = torch.tensor(texts, dtype=torch.long, device=model.device)
        with torch.inference_mode():
            logits = model(ids[:, :-1], use_cache=False, logits_to_keep=last).logits
            return logits.log_softmax(-1).gather(-1, ids[:, -last:, None]).float().cpu().numpy()

    def prepare() -> Callable[[], Any]:
        run()
        return run

    return _if_installed(prepare)


def sorted_batches(name: str, prompts: Prompts, limits: Sequence[int], rows: int) -> Contender:
    """Batches of requests of like lengths: sorted by prompt into groups, and those by answer."""
    by_prompt = sorted(range(len(prompts)), key=lambda n: len(prompts[n]))
    groups = [by_prompt[start : start + 2 * rows] for start in range(0, len(prompts), 2 * rows)]
    order = [n for group in groups for n in sorted(group, key=limits.__getitem__)]

    def run() -> None:
        for start in range(0, len(order), rows):
            batch = order[start : start + rows]
            _generate(_model(name), [prompts[n] for n in batch], max(limits[n] for n in batch))

    def prepare() -> Callable[[], None]:
        _generate(_model(name), prompts[:2], 2)
        return run

    return _if_installed(prepare)


def continuous_batching(
    name: str, prompts: Prompts, limits: Sequence[int], **fields: Any
) -> Contender:
    """The manager behind `generate_batch`, which alone takes a limit for each request."""

    def run(prompts: Prompts = prompts, limits: Sequence[int] = limits) -> None:
        from transformers import ContinuousBatchingConfig, GenerationConfig

        with _model(name).continuous_batching_context_manager(
            GenerationConfig(do_sample=False, eos_token_id=-1, pad_token_id=0),
            continuous_batching_config=ContinuousBatchingConfig(**fields),
        ) as manager:
            for prompt, limit in zip(prompts, limits, strict=True):
                manager.add_request(list(prompt), max_new_tokens=limit)
            lengths = [len(manager.get_result(timeout=600).generated_tokens) for _ in prompts]
        assert sorted(lengths) == sorted(limits)

    def prepare() -> Callable[[], None]:
        run(prompts[:2], [2, 2])
        return run

    return _if_installed(prepare)


def grpo(
    name: str, prompts: np.ndarray, samples: int, new: int, temperature: float, rate: float
) -> Contender:
    """A step of GRPO, with one forward pass for the gradient and fused Adam."""

    def prepare() -> Callable[[], None]:
        import torch

        model = _model(name)
        optimizer = torch.optim.Adam(model.parameters(), rate, fused=True)
        ids = torch.tensor(prompts, dtype=torch.long, device=model.device).repeat_interleave(
            samples, 0
        )
        sampling = {"do_sample": True, "temperature": temperature, "top_k": 0, "pad_token_id": 0}

        def run() -> None:
            texts = model.generate(ids, attention_mask=ids >= 0, max_new_tokens=new, **sampling)
            rewards = (texts[:, -new:] % 2).float().mean(-1).reshape(-1, samples)
            gain = (rewards - rewards.mean(-1, True)) / (rewards.std(-1, keepdim=True) + 1e-4)
            logits = model(texts[:, :-1], use_cache=False, logits_to_keep=new).logits / temperature
            logprobs = logits.log_softmax(-1).gather(-1, texts[:, -new:, None])[..., 0]
            ratio, gain = (logprobs - logprobs.detach()).exp(), gain.reshape(-1, 1)
            optimizer.zero_grad()
            (-torch.minimum(ratio * gain, ratio.clip(0.8, 1.2) * gain).mean()).backward()
            optimizer.step()

        run()
        return run

    return _if_installed(prepare)
