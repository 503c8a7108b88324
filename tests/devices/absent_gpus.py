"""Describes NVIDIA GPUs to XLA's compiler, which then compiles for them with none present."""

import jax
from jax.experimental import topologies

# From NVIDIA's data sheets.
GPUS = {
    "T4": {
        "capability": (7, 5),
        "core_count": 40,
        "fpus_per_core": 64,
        "threads_per_core_limit": 1024,
        "shared_memory_per_core": 64 << 10,
        "shared_memory_per_block_optin": 64 << 10,
        "l2_cache_size": 4 << 20,
        "memory_bandwidth": 320 * 10**9,
        "device_memory_size": 15 << 30,
    },
    "H100": {
        "capability": (9, 0),
        "core_count": 132,
        "fpus_per_core": 128,
        "threads_per_core_limit": 2048,
        "shared_memory_per_core": 228 << 10,
        "shared_memory_per_block_optin": 227 << 10,
        "l2_cache_size": 50 << 20,
        "memory_bandwidth": 3352 * 10**9,
        "device_memory_size": 79 << 30,
    },
}
COMMON = {
    "clock_rate_ghz": 1.6,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "shared_memory_per_block": 48 << 10,
    "registers_per_core_limit": 1 << 16,
    "registers_per_block_limit": 1 << 16,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
}
VERSIONS = {
    "driver_version": '"13.0.0"',
    "runtime_version": '"13.0.0"',
    "compile_time_toolkit_version": '"13.0.0"',
    "dnn_version": '"9.12.0"',
}


def device(name):
    """A device to compile for. Nothing can run on it."""
    fields = GPUS[name] | COMMON | (VERSIONS if jax.__version_info__ >= (0, 11) else {})
    major, minor = fields.pop("capability")
    info = " ".join(f"{field}: {value}" for field, value in fields.items())
    description = (
        f"gpu_device_info {{ {info} cuda_compute_capability {{ major: {major} minor: {minor} }} }} "
        f'platform_name: "CUDA" device_description_str: "{name}" '
        "runtime_version { major: 13 } dnn_version_info { major: 9 minor: 12 }"
    )
    jax.devices()  # registers the CUDA plugin
    found = topologies.get_topology_desc(
        platform="cuda", target_config=description, topology="1x1x1"
    )
    return found.devices[0]
