"""Runs the notebook's first cell in an environment that has the versions of Colab's image.

Usage: python -m tests.devices.colab PYTHON WHEEL. It changes the environment of PYTHON. Colab's
upload dialog and the driver's `nvidia-smi` are stand-ins, and no GPU is visible.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

IMAGE = ["jax==0.7.2", "flax==0.11.2", "jax-cuda12-plugin==0.7.2"]
NOTEBOOK = Path(__file__).parents[2] / "notebooks/tour.ipynb"
CELL = "".join(json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"][1]["source"])
UPLOAD = """
import pathlib, sys, types
wheel = pathlib.Path({wheel!r})
files = types.SimpleNamespace(upload=lambda: {{wheel.stem + " (1).whl": wheel.read_bytes()}})
sys.modules.update({{"google.colab": types.SimpleNamespace(), "google.colab.files": files}})
"""
MATCHING = """
import flax_cached_attn.generation.generate
assert version("jax-cuda12-plugin") == version("jax-cuda12-pjrt") == version("jaxlib") != "0.7.2"
"""


def main(python, wheel):
    subprocess.run([python, "-m", "pip", "install", "-q", *IMAGE], check=True)
    with tempfile.TemporaryDirectory() as folder:

        def check(program, fails, says):
            path = f"{folder}{os.pathsep}{os.environ['PATH']}"
            environment = os.environ | {"PATH": path, "CUDA_VISIBLE_DEVICES": ""}
            run = subprocess.run(
                [python, "-c", program], cwd=folder, env=environment, capture_output=True, text=True
            )
            said = run.stdout + run.stderr
            assert bool(run.returncode) == fails and says in said, said

        def driver(report):
            (script := Path(folder, "nvidia-smi")).write_text(f"#!/bin/sh\necho '{report}'\n")
            script.chmod(0o755)

        driver("No devices were found")
        check(CELL, True, "Set SOURCE")
        upload = UPLOAD.format(wheel=os.path.abspath(wheel))
        check(f"import jax\n{upload}{CELL}", True, "JAX was upgraded")
        check(CELL + MATCHING, False, "No GPU or TPU was found")
        for banner in ("CUDA Version: 12.4", "CUDA UMD Version: 12.4"):
            driver(f"Driver Version: 550.54.15  {banner}")
            check(CELL, True, "has a GPU, but JAX cannot use it")
    print("The first cell passed.")


if __name__ == "__main__":
    main(*sys.argv[1:])
