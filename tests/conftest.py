import gc
import os
from importlib.metadata import version

# Most of the suite's time goes into compiling tiny programs, which optimising does not repay.
# Only jaxlib 0.10 knows the second flag.
os.environ["XLA_FLAGS"] = " ".join(
    ["--xla_backend_optimization_level=0"]
    + ["--xla_cpu_use_fusion_emitters=false"] * version("jaxlib").startswith("0.10.")
    + [os.environ.get("XLA_FLAGS", "")]
)
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")

import jax
import pytest
from hypothesis import HealthCheck, settings

jax.config.update("jax_numpy_rank_promotion", "raise")
jax.config.update("jax_default_matmul_precision", "highest")
# Much of the rest goes into tracing and lowering, which make many objects that live long.
jax.config.update("jax_traceback_in_locations_limit", 0)
gc.set_threshold(200_000, 20, 20)

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption(
        "--as-on-a-gpu", action="store_true", help="run a GPU's attention and writes on the CPU"
    )


def pytest_configure(config):
    if config.getoption("--as-on-a-gpu"):
        from flax_cached_attn.decoding import runner
        from flax_cached_attn.kernels import lowering

        lowering._target = lambda platform, module: lowering.Target("cuda")
        runner.unrolls_scans = lambda: True


@pytest.fixture(scope="session", autouse=True)
def share_compilations(tmp_path_factory):
    """Many tests lower the same programs. TEST_COMPILATION_CACHE keeps them between runs."""
    folder = tmp_path_factory.getbasetemp()
    shared = folder.parent if "PYTEST_XDIST_WORKER" in os.environ else folder
    kept = os.environ.get("TEST_COMPILATION_CACHE", str(shared / "compiled"))
    jax.config.update("jax_compilation_cache_dir", kept)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.05)


@pytest.fixture(scope="module", autouse=True)
def free_programs():
    """Each compiled program holds memory mappings, of which a process may have only so many."""
    yield
    with open("/proc/self/maps") if os.path.exists("/proc/self/maps") else open(os.devnull) as maps:
        if sum(1 for _ in maps) > 30_000:
            jax.clear_caches()
