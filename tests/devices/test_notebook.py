"""The notebook's first cell on a made-up PCI bus. Nothing is installed, and no TPU is started."""

import glob
import json
import shutil
import subprocess
import types
from pathlib import Path

import jax
import pytest
from jax._src import hardware_utils

NOTEBOOK = Path(__file__).parents[2] / "notebooks/tour.ipynb"
GOOGLE, NETWORK_CARD, V5E = "0x1ae0", "0x0042", "0x0063"


@pytest.mark.parametrize(
    ("vendor", "device", "platform"),
    [
        *((GOOGLE, chip, "tpu") for chip in hardware_utils._TPU_PCI_DEVICE_IDS),
        (GOOGLE, NETWORK_CARD, "cpu"),
        ("0x8086", V5E, "cpu"),
    ],
)
def test_it_finds_each_tpu_that_jax_knows(vendor, device, platform, tmp_path, monkeypatch):
    (slot := tmp_path / "sys/bus/pci/devices/0000:00:04.0").mkdir(parents=True)
    (slot / "vendor").write_text(vendor + "\n")
    (slot / "device").write_text(device + "\n")
    find, installed, asked = glob.glob, [], []

    def pip(command, **_):
        installed.append(command[-1])
        return types.SimpleNamespace(returncode=0)

    def devices(name):
        asked.append(name)
        return [types.SimpleNamespace(device_kind=name)]

    monkeypatch.delenv("TPU_ACCELERATOR_TYPE", raising=False)
    monkeypatch.setattr(glob, "glob", lambda pattern: find(f"{tmp_path}{pattern}"))
    monkeypatch.setattr(shutil, "which", lambda _: None)
    monkeypatch.setattr(subprocess, "run", pip)
    monkeypatch.setattr(jax, "devices", devices)
    cell = "".join(json.loads(NOTEBOOK.read_text(encoding="utf-8"))["cells"][1]["source"])
    exec(cell.replace('SOURCE = ""', 'SOURCE = "clone"'), {})
    assert asked == [platform]
    assert (f"jax[tpu]=={jax.__version__}" in installed) == (platform == "tpu")
