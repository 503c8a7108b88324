"""SmolLM2-360M: its decoding beside llama.cpp's, and with SmolLM2-135M as its draft."""

import functools

import jax

import flax_cached_attn as fca
from benchmarks.checkpoints import SMOL, SMOL_360M, generating, load, random_prompts
from benchmarks.harness import Report, size
from benchmarks.peers import llama_cpp

NEW = size(32, 4)
DRAFTED = size(48, 4)
DRAFT_OPTIONS = {"num_tokens": 6, "min_confidence": 0.5}
PROMPTS = {
    "Code": "Write a Python function that checks whether a number is prime.",
    "A list": "List the planets of the solar system in order, one on each line.",
    "Prose": "Explain why the sky is blue.",
}


def decode(report: Report) -> None:
    prompt = random_prompts(1, 4)
    contenders = {
        "Ours, exact": generating(load(SMOL_360M), prompt, NEW),
        "Ours, int8 weights": generating(load(SMOL_360M, weights="int8"), prompt, NEW),
        **llama_cpp.contenders(SMOL_360M, 1, 4, NEW),
    }
    report.rates("SmolLM2-360M", "Decode", report.race(contenders, rounds=3), tokens=NEW)


def draft(report: Report) -> None:
    """Greedy answers to chat prompts, which are counted in the time."""
    text, table, plain = load(SMOL_360M), "A draft model", "No draft"
    smaller = {"Exact draft": load(SMOL), "int8 draft": load(SMOL, weights="int8")}
    drafts = {name: fca.Draft(s.model, s.variables, **DRAFT_OPTIONS) for name, s in smaller.items()}
    seconds, answers = dict.fromkeys([plain, *drafts], 0.0), {}

    def answer(name: str, prompt: list[int]) -> None:
        run = generating(text, [prompt], DRAFTED, eos_id=text.eos_ids, draft=drafts.get(name))
        answers[name] = jax.device_get(run())

    for column, question in PROMPTS.items():
        prompt = text.encode([{"role": "user", "content": question}])
        timings = report.race({n: functools.partial(answer, n, prompt) for n in seconds}, rounds=2)
        assert all((found.tokens == answers[plain].tokens).all() for found in answers.values())
        report.rates(table, column, timings, tokens=int(answers[plain].lengths[0]))
        seconds = {name: total + timings[name].median for name, total in seconds.items()}
    best = min(drafts, key=seconds.__getitem__)
    goal = f"SmolLM2-360M with a draft, over plain, on all three prompts ({best})"
    report.target(goal, seconds[plain] / seconds[best], at_least=1.2)


CASES = (decode, draft)
