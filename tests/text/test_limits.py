import os
import subprocess
import sys

import pytest

import flax_cached_attn as fca
from flax_cached_attn.text import budget, sandbox
from tests.text import cases, tokenizer_kinds

HI = [{"role": "user", "content": "a"}]
LONG = "{% set long = 'a' * 1000000 %}"


def doubling(expression, start="'ab'"):
    loop = f"{{% for _ in range(99) %}}{{% set n.x = {expression} %}}{{% endfor %}}"
    return f"{{% set n = namespace(x={start}) %}}{loop}{{{{ n.x }}}}"


@pytest.mark.parametrize(
    "template",
    [
        "{% set r = range(99999) %}{% for _ in r %}{% for _ in r %}{% endfor %}{% endfor %}",
        "{% macro f(n) %}{% if n %}{{ f(n - 1) ~ f(n - 1) }}{% endif %}{% endmacro %}{{ f(60) }}",
        "{% for n in [60] recursive %}{% if n %}{{ loop([n - 1, n - 1]) }}{% endif %}{% endfor %}",
        "{{ range(99999) | select('in', range(99999) | list) | list }}",
    ],
)
def test_a_template_that_never_ends(template, monkeypatch):
    monkeypatch.setattr(budget, "MAX_SECONDS", 0.1)
    with pytest.raises(fca.CheckpointError, match=r"limit of 0\.1 seconds"):
        sandbox.render(template, {})


@pytest.mark.parametrize(
    "template",
    [
        "{{ 'a' * 10**11 }}",
        "{{ 10**11 * [0] }}",
        "{{ 9 ** (9 ** 99) }}",
        "{{ 5 | round(-1000000000) }}",
        "{{ 'a' | center(10**11) }}",
        "{{ 'a'.ljust(10**11) }}",
        "{{ '%99999999999s' % 'a' }}",
        "{{ '%*s' | format(10**11, 'a') }}",
        "{{ '{:{}}'.format('a', 10**11) }}",
        "{{ strftime_now('%99999999999Y') }}",
        "{{ [1] | tojson(indent=10**11) }}",
        "{{ [1] | batch(10**11, 0) | list }}",
        "{{ ('a\n' * 100000) | indent(1000000) }}",
        LONG + "{{ long.replace('a', long) }}",
        LONG + "{{ long | replace('', long) }}",
        LONG + "{{ long | join(long) }}",
        LONG + "{{ long.join(long) }}",
        LONG + "{{ long | wordwrap(1) }}",
        LONG + "{% for _ in range(99999) %}{{ long }}{% endfor %}",
        "{{ ([[0]] * 50000) | sum(start=[]) }}",
        "{% macro f() %}{{ f(varargs, varargs) }}{% endmacro %}{{ f(1) }}",
        doubling("n.x + n.x"),
        doubling("n.x ~ n.x"),
        doubling("[n.x, n.x]"),
        doubling("dict(a=n.x, b=n.x)"),
        doubling("n.x * n.x", start=3),
        "{{ 1 }}" * 20_000,
    ],
    ids=lambda template: template[-50:],
)
def test_a_template_that_would_fill_the_memory(template):
    with pytest.raises(fca.CheckpointError, match="went over its limit of"):
        sandbox.render(template, {})


def test_a_long_conversation_is_within_the_limits(tmp_path):
    folder = tokenizer_kinds.write("byte-level", tmp_path, chat_template=cases.TEMPLATES["chatml"])
    model = fca.TextModel.load(folder)
    messages = [{"role": "user", "content": "a " * 50}] * 2000
    assert model.encode(messages).count(model.eos_ids[0]) == 2000


def test_a_prompt_is_refused_before_it_is_tokenized_whole(folder):
    model = fca.TextModel.load(folder)
    with pytest.raises(fca.CacheOverflowError, match=r"about 6,9\d\d,\d+ tokens.* 64 positions"):
        model.generate("a" * 7_000_000)
    with pytest.raises(ValueError, match="limit of 8,000,000 characters"):
        model.encode(HI, {"documents": [{"text": "a" * 8_000_000}]})
    with pytest.raises(ValueError, match="the limit is 50,000"):
        model.chat(HI * 1_000_000)
    model.chat_template = "{{ 'a' * 9000000 }}"
    with pytest.raises(ValueError, match="limit of 8,000,000 characters"):
        model.chat(HI)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce this limit")
def test_the_refusals_fit_in_4_gb(folder):
    program = """
import os, resource, sys
# Each core's threads reserve address space of their own.
os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
resource.setrlimit(resource.RLIMIT_AS, (4 * 10**9, 4 * 10**9))
import flax_cached_attn as fca

model = fca.TextModel.load(sys.argv[1])
model.chat_template = "{% for _ in range(99999) %}{{ messages[0].content * 99999 }}{% endfor %}"
for prompt in (
    "ab " * 17_000_000,
    "ab " * 2_600_000,
    [{"role": "user", "content": "<s>" * 17_000_000}],
    [{"role": "user", "content": "\\N{GRINNING FACE}"}],
):
    try:
        model.stream(prompt)
    except ValueError as error:
        print(error)
"""
    run = subprocess.run(
        [sys.executable, "-c", program, folder],
        capture_output=True,
        text=True,
        env=os.environ | {"JAX_PLATFORMS": "cpu"},
        timeout=120,
    )
    limits = ["8,000,000 characters", "64 positions", "8,000,000 characters", "512 MiB"]
    lines = run.stdout.splitlines()
    assert len(lines) == len(limits), run.stderr
    assert all(limit in line for limit, line in zip(limits, lines, strict=True))
