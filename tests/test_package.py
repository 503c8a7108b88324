"""The package as a whole: its layers, its import, and its manual."""

import ast
import doctest
import importlib
import os
import re
import subprocess
import sys
from pathlib import Path

import jax
import pytest

import flax_cached_attn as fca

ROOT, SOURCE = Path(__file__).parent.parent, Path(fca.__file__).parent
LEVELS = [
    "core",
    "kernels",
    "fusion",
    "rewriting",
    "cache",
    "model",
    "attention",
    "linen",
    "nnx",
    "sampling",
]
LEVELS += ["proof", "decoding", "prefix", "generation", "testing", "quantization", "_public"]
LEVELS += ["models", "text", "evaluation", "cli"]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted(ROOT.glob("docs/*.md"))]


def level(part):
    return 0 if part in ("_version", "errors") else LEVELS.index(part)


def test_imports_go_downward_only():
    edges, know_flax = set(), set()
    for path in SOURCE.rglob("*.py"):
        part = path.relative_to(SOURCE).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8"))):
            if isinstance(node, ast.Import | ast.ImportFrom) and not part.startswith("__"):
                assert not getattr(node, "level", 0), f"{path} has a relative import"
                prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
                names = [(prefix + alias.name).split(".") for alias in node.names]
                edges |= {(part, name[1]) for name in names if name[0] == "flax_cached_attn"}
                if any(name[0] == "flax" for name in names):
                    know_flax.add(part)
    assert ("linen", "cache") in edges
    assert not [(user, used) for user, used in edges if level(used) > level(user)]
    assert know_flax == {"linen", "nnx", "models", "cli"}  # The command prints Flax's version.
    assert not {(user, used) for user, used in edges if used in ("linen", "nnx")} - {
        ("linen", "linen"),
        ("nnx", "nnx"),
        ("models", "linen"),
        ("_public", "linen"),
    }


@pytest.mark.slow
def test_importing_needs_no_extra_and_starts_no_backend():
    program = """
import sys
sys.modules.update(dict.fromkeys("huggingface_hub tokenizers jinja2 torch lm_eval qwix".split()))
from flax_cached_attn import *
import jax, flax_cached_attn as fca
assert not jax._src.xla_bridge.backends_are_initialized()
assert jax.config.jax_compilation_cache_dir is None
fca.TextModel.load("some/model")
"""
    environment = {k: v for k, v in os.environ.items() if k != "JAX_COMPILATION_CACHE_DIR"}
    run = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, env=environment
    )
    assert "from the `text` extra" in run.stderr.splitlines()[-1]


def test_the_reference_lists_exactly_the_public_names():
    listed = set(re.findall(r"`fca\.(\w+)", (ROOT / "docs/api.md").read_text(encoding="utf-8")))
    assert listed == {*fca.__all__, "evaluation", "models", "nnx", "TextModel"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists(), file
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [heading.lower().replace(" ", "-") for heading in headings]


def examples():
    programs = {
        page.name: "\n".join(re.findall(r"```python\n(.*?)```", page.read_text("utf-8"), re.DOTALL))
        for page in PAGES
    }
    for page in (ROOT / "tests/released_examples.txt").read_text("utf-8").split("\n==== ")[1:]:
        name, code = page.split("\n", 1)
        if code != programs.get(name):
            programs[f"released {name}"] = code
    for name, code in programs.items():
        marks = [pytest.mark.network] if code.startswith("# needs") else []
        if code:
            yield pytest.param(code, id=name, marks=marks)


@pytest.mark.slow
@pytest.mark.parametrize("code", list(examples()))
def test_the_examples_of_this_manual_and_of_the_released_one_run(code, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if "import lm_eval" in code:
        pytest.importorskip("lm_eval")
    if code.startswith("# needs four devices"):
        environment = os.environ | {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "4"}
        subprocess.run([sys.executable, "-c", code], env=environment, check=True)
    else:
        with jax.numpy_rank_promotion("allow"):
            exec(code, {"__name__": __name__})


@pytest.mark.slow
@pytest.mark.parametrize(
    "name",
    [
        "linen.attention",
        "linen.drop_in",
        "linen.recurrent",
        "nnx.attention",
        "nnx.drop_in",
        "generation.generate",
        "generation.engine",
        "generation.own_loop",
    ],
)
def test_docstring_examples(name):
    results = doctest.testmod(importlib.import_module(f"flax_cached_attn.{name}"))
    assert results.attempted and not results.failed
