"""For each decoder's `model_type`: how to read its config, and what it calls its weights."""

from collections.abc import Callable

from flax_cached_attn.models.decoder import Config
from flax_cached_attn.models.families import bigcode, gemma, gpt2, llama, mistral, opt, qwen
from flax_cached_attn.models.settings import Settings
from flax_cached_attn.models.weights import Names

FAMILIES: dict[str, tuple[Callable[[Settings], Config], Names]] = {
    "gemma2": (gemma.describe_2, gemma.NAMES),
    "gemma3": (gemma.describe_multimodal_3, gemma.NAMES),
    "gemma3_text": (gemma.describe_3, gemma.NAMES),
    "gpt2": (gpt2.describe, gpt2.NAMES),
    "gpt_bigcode": (bigcode.describe, bigcode.NAMES),
    "llama": (llama.describe, llama.NAMES),
    "mistral": (mistral.describe, llama.NAMES),
    "opt": (opt.describe, opt.NAMES),
    "qwen2": (qwen.describe_2, llama.NAMES),
    "qwen3": (qwen.describe_3, llama.NAMES),
}
