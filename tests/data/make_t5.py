"""Writes what the tests of T5 compare with, using transformers and none of this package.

    pip install ".[peers]" && python -m tests.data.make_t5

`t5/` gets two tiny random checkpoints, and `expected.json` the results of those and of the real
ones.
"""

import functools
import json
from pathlib import Path

import torch
import transformers

HERE = Path(__file__).parent / "t5"
SIZES = {"vocab_size": 23, "d_model": 16, "d_kv": 6, "d_ff": 12, "num_heads": 2, "num_layers": 2}
SIZES |= {"relative_attention_num_buckets": 8, "relative_attention_max_distance": 10}
TINY = {
    "relu": {},
    "gated": {"feed_forward_proj": "gated-gelu", "num_decoder_layers": 1},
}
PIECES = ["<pad>", "</s>", "<unk>", "▁", "▁the", "▁a", "at", *"abcdefghimnorst."]
TINY_TEXTS = ["the cat sat on a mat and a dog ran after it.", "a", " bad  fish "]
REAL = ["google-t5/t5-small", "google/flan-t5-small"]
REAL_TEXTS = [
    "translate English to German: The house is wonderful, and the garden is small.",
    "summarize: "
    + "The tower is 324 metres tall, about the same height as a building of 81 storeys. "
    "Its base is square. It was the tallest structure in the world for 41 years, until a taller "
    "one was finished in New York in 1930. " * 3,
    "Why is the sky blue?",
]
SPACED = ["", " ", "a  b\n\tc ", " <extra_id_0> x<extra_id_1>y </s>", "ﬁn ① 日本 don 't , ok ."]


def write_tiny(name, settings):
    torch.manual_seed(3)
    config = transformers.T5Config(**SIZES, **settings, decoder_start_token_id=0)
    model = transformers.T5ForConditionalGeneration(config)
    if name == "gated":
        model.lm_head.weight = torch.nn.Parameter(model.shared.weight.clone())
    for key, parameter in model.named_parameters():
        parameter.copy_(0.5 * torch.randn_like(parameter) + ("layer_norm" in key))
    model.save_pretrained(folder := HERE / name)
    if name == "gated":  # as Flan-T5's own config has it
        saved = json.loads((folder / "config.json").read_text()) | {"tie_word_embeddings": False}
        del saved["scale_decoder_outputs"]
        (folder / "config.json").write_text(json.dumps(saved, indent=2) + "\n")
    vocabulary = [(piece, -1.0 - number / 8) for number, piece in enumerate(PIECES)]
    transformers.T5Tokenizer(vocab=vocabulary, extra_ids=0).save_pretrained(folder)
    return folder


def results(name, texts, new, with_logits=False):
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name, dtype=torch.float32).eval()
    decode = functools.partial(
        tokenizer.decode, skip_special_tokens=True, clean_up_tokenization_spaces=False
    )
    found = {"texts": texts, "sources": [tokenizer.encode(text) for text in texts], "new": new}
    found["spaced"] = [[text, ids := tokenizer.encode(text), decode(ids)] for text in SPACED]

    def run(source, **options):
        options |= {"max_new_tokens": new, "do_sample": False, "return_dict_in_generate": True}
        out = model.generate(torch.tensor([source]), **options)
        return [row[1 : [*row, 1].index(1) + 1] for row in out.sequences.tolist()], out

    found["greedy"] = [run(source)[0][0] for source in found["sources"]]
    found["answers"] = [decode(ids) for ids in found["greedy"]]
    beams = {"num_beams": 4, "num_return_sequences": 4, "early_stopping": "never"}
    searched = [run(source, output_scores=True, **beams) for source in found["sources"]]
    found["beam_tokens"] = [rows for rows, _ in searched]
    found["beam_scores"] = [out.sequences_scores.tolist() for _, out in searched]
    if with_logits:
        found["target"] = [(7 * i * i + 3 * i) % 23 for i in range(14)]
        source, target = torch.tensor(found["sources"][:1]), torch.tensor([found["target"]])
        logits = model(source, decoder_input_ids=target).logits[0]
        found["logits"] = logits.double().round(decimals=6).tolist()
    return found


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    expected = {
        name: results(write_tiny(name, settings), TINY_TEXTS, 12, with_logits=True)
        for name, settings in TINY.items()
    }
    expected |= {name: results(name, REAL_TEXTS, 32) for name in REAL}
    (HERE / "expected.json").write_text(json.dumps(expected) + "\n")
