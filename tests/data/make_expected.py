"""Writes what the tests compare with, using transformers and none of this package.

    pip install ".[peers]" && python -m tests.data.make_expected [PART ...]

The parts, all of them by default:

- `checkpoints`: one tiny random model for each shape of each family, with its logits.
- `rope`: the logits of one of them under other rotary settings, in `rope.npz`.
- `text`: digests of the ids of seeded texts and conversations, in `text.json`.
- `real`: tokens from the real checkpoints, in `real.json`.
"""

import json
import shutil
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers

from tests.models import folders
from tests.text import cases, tokenizer_kinds

HERE = Path(__file__).parent
TOKENS = [[(7 * i * i + 3 * i) % 23 for i in range(12)]]

GPT = {"n_embd": 12, "n_head": 3, "n_layer": 2, "n_positions": 16}
SIZES = {"hidden_size": 16, "num_attention_heads": 4, "num_hidden_layers": 2}
OPT = SIZES | {"ffn_dim": 12, "max_position_embeddings": 16}
LLAMA = SIZES | {"num_key_value_heads": 2, "intermediate_size": 12, "max_position_embeddings": 64}
WIDE = LLAMA | {"head_dim": 16, "num_hidden_layers": 1}
SCALED = {"rope_theta": 50.0, "original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "factor": 32.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
GEMMA = LLAMA | {"head_dim": 6, "sliding_window": 3, "query_pre_attn_scalar": 5}
GEMMA3 = GEMMA | {
    "sliding_window_pattern": 2,
    "rope_theta": 200.0,
    "rope_local_base_freq": 20.0,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
VISION = SIZES | {"intermediate_size": 4, "num_hidden_layers": 1, "image_size": 4, "patch_size": 2}
MODELS = {
    "gemma2": ("gemma2", GEMMA | {"attn_logit_softcapping": 3.0, "final_logit_softcapping": 4.0}),
    "gemma3": ("gemma3_text", GEMMA3),
    "gemma3-multimodal": (
        "gemma3",
        {
            "text_config": GEMMA3 | {"vocab_size": 23},
            "vision_config": VISION | {"vision_use_head": False},
            "mm_tokens_per_image": 4,
        },
    ),
    "gpt2": ("gpt2", GPT),
    "gpt2-scaled": ("gpt2", GPT | {"scale_attn_by_inverse_layer_idx": True, "n_inner": 7}),
    "bigcode-multi-query": ("gpt_bigcode", GPT),
    "bigcode-multi-head": (
        "gpt_bigcode",
        GPT | {"multi_query": False, "activation_function": "gelu"},
    ),
    "opt": ("opt", OPT),
    "opt-350m": ("opt", OPT | {"word_embed_proj_dim": 8, "do_layer_norm_before": False}),
    "opt-bare": (
        "opt",
        OPT
        | {
            "enable_bias": False,
            "layer_norm_elementwise_affine": False,
            "_remove_final_layer_norm": True,
        },
    ),
    "llama": (
        "llama",
        LLAMA | {"tie_word_embeddings": True, "rope_parameters": {"rope_theta": 30.0}},
    ),
    "llama-biased": (
        "llama",
        LLAMA
        | {
            "attention_bias": True,
            "mlp_bias": True,
            "rope_parameters": {"rope_type": "linear", "factor": 3.0},
        },
    ),
    "llama3": ("llama", WIDE | {"rope_parameters": LLAMA3 | SCALED}),
    "mistral": ("mistral", LLAMA | {"sliding_window": 3}),
    "qwen2": (
        "qwen2",
        LLAMA | {"use_sliding_window": True, "sliding_window": 4, "max_window_layers": 1},
    ),
    "qwen3-yarn": (
        "qwen3",
        WIDE | {"rope_parameters": {"rope_type": "yarn", "factor": 2.0} | SCALED},
    ),
}

PROMPTS = ["Hello", "The three primary colours are", "def fibonacci(n):\n    '''Naïve 🙂 version"]
MESSAGES = [{"role": "user", "content": "What is the capital of France?"}]


def tiny_checkpoints():
    shutil.rmtree(HERE / "checkpoints", ignore_errors=True)
    for name, (family, settings) in MODELS.items():
        torch.manual_seed(0)
        special = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
        config = transformers.AutoConfig.for_model(family, vocab_size=23, **special, **settings)
        model = transformers.AutoModelForCausalLM.from_config(config).eval()
        for key, parameter in model.named_parameters():
            is_gain = parameter.ndim == 1 and key.endswith("weight") and "gemma" not in family
            # Exact in bfloat16, so that the tests can also store them so.
            parameter.copy_((0.3 * torch.randn_like(parameter) + is_gain).bfloat16())
        model.save_pretrained(folder := HERE / "checkpoints" / name)
        (folder / "generation_config.json").unlink()
        np.save(folder / "logits.npy", model(torch.tensor(TOKENS)).logits.numpy())


def rotary_settings():
    logits = {}
    for name, settings in folders.ROPE_SETTINGS.items():
        with tempfile.TemporaryDirectory() as folder:
            folders.copy("qwen3-yarn", Path(folder), **settings)
            model = transformers.AutoModelForCausalLM.from_pretrained(folder)
            logits[name] = model(torch.tensor(TOKENS)).logits.numpy()
    np.savez(HERE / "rope.npz", **logits)


def texts():
    recorded = {}
    for kind in tokenizer_kinds.KINDS:
        for template in cases.TEMPLATES:
            with tempfile.TemporaryDirectory() as folder:
                eos, results = cases.results_of_transformers(
                    kind, template, Path(folder), **cases.RECORDED
                )
            own = recorded.setdefault(kind, {"eos": eos})
            own[template] = " ".join(map(cases.digest, results))
    (HERE / "text.json").write_text(json.dumps(recorded, indent=1) + "\n")


def real_checkpoints():
    expected = {}
    for name in ("openai-community/gpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

        def run(ids, model=model, **options):
            ids = torch.tensor([ids])
            options |= {"attention_mask": torch.ones_like(ids), "pad_token_id": 0}
            out = model.generate(ids, do_sample=False, return_dict_in_generate=True, **options)
            return out.sequences[:, ids.shape[1] :].tolist(), out

        prompts = [tokenizer(text).input_ids for text in PROMPTS]
        expected[name] = own = {"texts": PROMPTS, "prompts": prompts}
        own["greedy"] = [run(ids, max_new_tokens=32)[0][0] for ids in prompts]
        own["penalised"] = [
            run(ids, max_new_tokens=32, repetition_penalty=1.3)[0][0] for ids in prompts
        ]
        if tokenizer.chat_template:
            ids = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True)["input_ids"]
            answer = tokenizer.decode(run(ids, max_new_tokens=32)[0][0], skip_special_tokens=True)
            own["chat"] = {"messages": MESSAGES, "ids": ids, "answer": answer}
            continue
        # A full stop as the EOS makes beams end at different lengths.
        beams = {"num_beams": 4, "num_return_sequences": 4, "early_stopping": "never"}
        beams |= {"eos_token_id": 13, "length_penalty": 0.8, "output_scores": True}
        found = [run(ids, max_new_tokens=20, **beams) for ids in prompts]
        own["beam_tokens"] = [
            [row[: [*row, 13].index(13) + 1] for row in rows] for rows, _ in found
        ]
        own["beam_scores"] = [out.sequences_scores.tolist() for _, out in found]
    (HERE / "real.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    parts = {
        "checkpoints": tiny_checkpoints,
        "rope": rotary_settings,
        "text": texts,
        "real": real_checkpoints,
    }
    for part in sys.argv[1:] or parts:
        parts[part]()
