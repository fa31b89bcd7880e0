"""`jax.jit` with the compiler settings that suit these models."""

from collections.abc import Callable
from typing import Any

import jax

from neuralwx.cache import cache_directory

_CPU_OPTIONS = {
    # Library fusions split the chains of elementwise work between matrix products.
    "xla_cpu_experimental_ynn_fusion_type": "",
    # Without its barriers, rematerialised work is merged back and saves no memory.
    "xla_disable_hlo_passes": "cse_barrier_expander",
}


def compiler_options() -> dict[str, Any]:
    return _CPU_OPTIONS if jax.default_backend() == "cpu" else {}


def jit(function: Callable[..., Any], **options: Any) -> Any:
    """For outermost functions only: compiler options cannot be nested."""
    return jax.jit(function, compiler_options=compiler_options(), **options)


def cache_compilations() -> None:
    """Keeps compiled programs on disk, where JAX has not been given a place already."""
    # Only process 0 writes the cache, and GPU processes compile together: the others
    # would wait for one that had found the program on its own disk.
    if jax.process_count() > 1 and jax.default_backend() == "gpu":
        return
    if jax.config.jax_compilation_cache_dir is None:  # type: ignore[attr-defined]
        jax.config.update(
            "jax_compilation_cache_dir", str(cache_directory() / "compiled")
        )
