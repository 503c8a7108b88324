"""Small models with random weights, written as a user would, beside transformers' own."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import flax_cached_attn as fca
from tests.toys import close, rows

torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
pytestmark = pytest.mark.slow
WIDTH, IMAGE = 16, 9
PROMPT = [1, 2, *[IMAGE] * 6, 3, 4, 5, IMAGE, IMAGE, IMAGE, 6]


def randomised(model):
    torch.manual_seed(0)
    for parameter in model.parameters():
        torch.nn.init.normal_(parameter, 1.0 * (parameter.ndim == 1), 0.3)
    return {"params": {name: jnp.asarray(x.numpy()) for name, x in model.state_dict().items()}}


class Ported(nn.Module):
    """Reads transformers' tensors by their own names."""

    def tensor(self, name):
        return self.get_variable("params", f"{name}.weight")

    def linear(self, name, x, head_dim=None):
        y = x @ self.tensor(name).T
        return y if head_dim is None else y.reshape(*x.shape[:2], -1, head_dim)

    def norm(self, name, x):
        x *= jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)
        return x if name is None else x * jnp.broadcast_to(self.tensor(name), x.shape)

    def mlp(self, at, x, activation):
        gate, up = (self.linear(f"{at}.mlp.{name}_proj", x) for name in ("gate", "up"))
        return self.linear(f"{at}.mlp.down_proj", activation(gate) * up)


class Gemma4(Ported):
    @nn.compact
    def __call__(self, tokens):
        x, shared = self.tensor("model.embed_tokens")[tokens] * WIDTH**0.5, {}
        slow = fca.Rotary(frequencies=[1, 1e6 ** (-1 / 8), 0, 0, 0, 0, 0, 0])
        for number, slides in enumerate([True, False] * 2):
            at, size = f"model.layers.{number}", 8 if slides else 16
            fields = {"window": 4, "rope": fca.Rotary()} if slides else {"rope": slow}
            attention = fca.CachedAttention(decode=True, scale=1.0, **fields)
            h, own = self.norm(f"{at}.input_layernorm", x), f"{at}.self_attn"
            query = self.norm(f"{own}.q_norm", self.linear(f"{own}.q_proj", h, size))
            blocks = tokens == IMAGE if slides else None
            if slides in shared:
                y = attention(query, shared_kv=shared[slides], block_ids=blocks)
            else:
                key = self.norm(f"{own}.k_norm", self.linear(f"{own}.k_proj", h, size))
                value = self.norm(None, self.linear(f"{own}.v_proj", h, size))
                y, shared[slides] = attention(query, key, value, block_ids=blocks, return_kv=True)
            y = self.linear(f"{own}.o_proj", y.reshape(*x.shape[:2], -1))
            x += self.norm(f"{at}.post_attention_layernorm", y)
            y = self.mlp(at, self.norm(f"{at}.pre_feedforward_layernorm", x), nn.gelu)
            x += self.norm(f"{at}.post_feedforward_layernorm", y)
        return self.linear("lm_head", self.norm("model.norm", x))


class DeepSeek(Ported):
    """The keys' up-projection is folded into the queries, so only the latent is stored."""

    @nn.compact
    def __call__(self, tokens):
        x = self.tensor("model.embed_tokens")[tokens]
        rope = fca.Rotary(pairing="adjacent", frequencies=[0] * 4 + [1, 0.01])
        for at in ("model.layers.0", "model.layers.1"):
            h, own = self.norm(f"{at}.input_layernorm", x), f"{at}.self_attn"
            query, both = (
                self.linear(f"{own}.q_proj", h, 10),
                self.linear(f"{own}.kv_a_proj_with_mqa", h),
            )
            to_keys, to_values = jnp.split(
                self.tensor(f"{own}.kv_b_proj").reshape(2, 11, 8), [6], 1
            )
            folded = jnp.einsum("bthd,hdl->bthl", query[..., :6], to_keys)
            latent = self.norm(f"{own}.kv_a_layernorm", both[..., :8])
            y = fca.CachedAttention(decode=True, value_dim=8, scale=10**-0.5, rope=rope)(
                jnp.concatenate([folded, query[..., 6:]], -1),
                jnp.concatenate([latent, both[..., 8:]], -1)[:, :, None],
            )
            y = jnp.einsum("bthl,hdl->bthd", y, to_values).reshape(*x.shape[:2], -1)
            x += self.linear(f"{own}.o_proj", y)
            x += self.mlp(at, self.norm(f"{at}.post_attention_layernorm", x), nn.silu)
        return self.linear("lm_head", self.norm("model.norm", x))


def assert_matches(ours, theirs, arguments=lambda text: {}):
    out = fca.generate(ours, randomised(theirs), [PROMPT], 8, logit_bias={IMAGE: -np.inf})
    text = torch.tensor([PROMPT + rows(out)[0]])
    with torch.no_grad():
        logits = theirs.eval()(text, use_cache=False, **arguments(text)).logits[0]
    logprobs = logits[len(PROMPT) - 1 : -1].log_softmax(-1).numpy()
    close(out.logprobs[0], logprobs[np.arange(8), out.tokens[0]], 1e-4)


SHARED = {"vocab_size": 20, "hidden_size": WIDTH, "intermediate_size": 24, "num_attention_heads": 2}


def test_gemma_4_with_images_and_shared_keys():
    from transformers.models.gemma4 import modeling_gemma4 as gemma

    config = transformers.Gemma4TextConfig(
        **SHARED,
        num_hidden_layers=4,
        num_kv_shared_layers=2,
        layer_types=["sliding_attention", "full_attention"] * 2,
        num_key_value_heads=1,
        head_dim=8,
        global_head_dim=16,
        sliding_window=4,
        hidden_size_per_layer_input=0,
        use_bidirectional_attention="vision",
    )
    theirs = transformers.Gemma4ForCausalLM(config)

    def masks(text):
        blocks = gemma.get_block_sequence_ids_for_mask((text == IMAGE).long(), text.device)
        given = {
            "attention_mask": None,
            "cache": None,
            "position_ids": None,
            "block_sequence_ids": blocks,
        }
        made = gemma.create_masks_for_vision_model(config, theirs.model.embed_tokens(text), **given)
        return {"attention_mask": made}

    assert_matches(Gemma4(), theirs, masks)


def test_deepseeks_latent_attention():
    config = transformers.DeepseekV3Config(
        **SHARED,
        num_hidden_layers=2,
        first_k_dense_replace=2,
        num_key_value_heads=2,
        q_lora_rank=None,
        kv_lora_rank=8,
        qk_nope_head_dim=6,
        qk_rope_head_dim=4,
        v_head_dim=5,
    )
    assert_matches(DeepSeek(), transformers.DeepseekV3ForCausalLM(config))
