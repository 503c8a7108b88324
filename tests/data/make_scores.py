"""Records transformers' log-probabilities of some texts, and its tokens under some options."""

import json
from pathlib import Path

import torch
import transformers

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
PAIRS = [
    ("The capital of France is", " Paris"),
    ("The capital of France is", " a small town near Zürich."),
    ("One, two, three,", " four, five, six"),
]

if __name__ == "__main__":
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME, dtype=torch.float32)
    prompts, following = ([tokenizer.encode(t) for t in side] for side in zip(*PAIRS, strict=True))
    found = {"name": NAME, "prompts": prompts, "continuations": following}
    found |= {"logprobs": [], "is_greedy": []}
    for prompt, tokens in zip(prompts, following, strict=True):
        with torch.no_grad():
            logits = model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        found["logprobs"].append(logits.log_softmax(-1)[range(len(tokens)), tokens].tolist())
        found["is_greedy"].append(logits.argmax(-1).tolist() == tokens)
    options = {"min_new_tokens": 12, "no_repeat_ngram_size": 2, "repetition_penalty": 1.1}
    tokens = model.generate(
        torch.tensor(prompts[2:]),
        max_new_tokens=24,
        do_sample=False,
        eos_token_id=30,
        sequence_bias=[[[28], 1.5]],
        **options,
    )
    found |= {"options": options, "tokens": tokens[0, len(prompts[2]) :].tolist()}
    (Path(__file__).parent / "scores.json").write_text(json.dumps(found) + "\n")
