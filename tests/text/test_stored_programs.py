"""The command's later runs trace nothing, and never use a stale or damaged program."""

import json
import os
import subprocess
import sys

import pytest


@pytest.mark.slow
def test_programs_are_reused_only_while_they_are_right(folder, command):
    store = folder / "programs"
    environment = os.environ | {"JAX_COMPILATION_CACHE_DIR": str(store), "JAX_LOG_COMPILES": "1"}
    arguments = ["--raw", "--temperature", "1", "--seed", "3", "--max-new-tokens", "20", "ab"]

    def run():
        """The answer, and whether the model was compiled."""
        program = [sys.executable, "-m", "flax_cached_attn", "--model", folder, *arguments]
        done = subprocess.run(program, env=environment, input="", capture_output=True, text=True)
        assert done.stdout == command(*arguments)[1], done.stderr
        return done.stdout, "jit(prefill)" in done.stderr

    answer, compiled = run()
    assert compiled and run() == (answer, False)
    for file in store.glob("*.program"):
        file.write_bytes(file.read_bytes()[:-9])
    assert run() == (answer, True)

    config = json.loads((folder / "config.json").read_text("utf-8"))
    (folder / "config.json").write_text(json.dumps(config | {"rms_norm_eps": 50.0}), "utf-8")
    changed, compiled = run()
    assert compiled and changed != answer
