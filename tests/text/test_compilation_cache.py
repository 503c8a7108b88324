"""The command keeps its programs in JAX's persistent cache, under JAX's own settings."""

import json
import os
import subprocess
import sys

import pytest

ARGUMENTS = ["--raw", "--max-new-tokens", "12", "ab"]


@pytest.fixture
def run(folder, command, tmp_path_factory):
    """Runs the command in a new process, and compares its answer with that of this process."""
    home = tmp_path_factory.mktemp("home")
    environment = {k: v for k, v in os.environ.items() if "COMPILATION_CACHE" not in k}
    environment |= {"XDG_CACHE_HOME": str(home), "JAX_LOG_COMPILES": "1"}

    def run(*options, **variables):
        program = [sys.executable, "-m", "flax_cached_attn", "--model", folder]
        done = subprocess.run(
            [*program, *ARGUMENTS, *options],
            env=environment | variables,
            cwd=home,
            input="",
            capture_output=True,
            text=True,
        )
        assert (done.returncode, done.stdout) == command(*ARGUMENTS, *options)[:2], done.stderr
        return done

    run.home = home
    return run


def loaded_the_model(done):
    return "cache hit for 'jit_short_prompts'" in done.stderr


def test_a_later_run_with_other_options_reuses_the_prefill(run):
    assert not loaded_the_model(run())
    assert loaded_the_model(run("--temperature", "0.7", "--seed", "1"))
    assert not (run.home / "flax-cached-attn").stat().st_mode & 0o077


@pytest.mark.slow
def test_a_damaged_or_outdated_program_is_not_used(run, folder):
    answer = run().stdout
    for file in (run.home / "flax-cached-attn").glob("*-cache"):
        file.write_bytes(file.read_bytes()[:-9])
    assert not loaded_the_model(run())
    config = json.loads((folder / "config.json").read_text("utf-8"))
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 50.0}), "utf-8")
    assert run().stdout != answer


@pytest.mark.slow
@pytest.mark.parametrize(
    "variables",
    [
        {"JAX_ENABLE_COMPILATION_CACHE": "false"},
        {"JAX_ENABLE_COMPILATION_CACHE": "false", "JAX_COMPILATION_CACHE_DIR": "programs"},
        {"JAX_COMPILATION_CACHE_DIR": "no-such-service://programs"},
        {"JAX_ENABLE_COMPILATION_CACHE": "false", "JAX_DISABLE_JIT": "1"},
    ],
)
def test_jaxs_settings_come_first(run, variables):
    run(**variables)
    assert not os.listdir(run.home)


@pytest.mark.slow
def test_the_cache_keeps_to_its_size(run):
    run(JAX_COMPILATION_CACHE_MAX_SIZE="20000")
    assert 0 < sum(file.stat().st_size for file in run.home.glob("*/*-cache")) <= 20000
