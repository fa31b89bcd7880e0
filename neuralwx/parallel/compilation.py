"""`jax.jit` with the compiler settings that suit these models."""

from collections.abc import Callable
from typing import Any

import jax

from neuralwx.cache import cache_directory


def compiler_options(precision: str = "float32") -> dict[str, Any]:
    if jax.default_backend() != "cpu":
        return {}
    # Library fusions split the chains of elementwise work between matrix products. The
    # library's products are slower too, except that it alone has them in bfloat16.
    library = "LIBRARY_FUSION_TYPE_INDIVIDUAL_DOT" if precision == "bfloat16" else ""
    return {
        "xla_cpu_experimental_ynn_fusion_type": library,
        # Without its barriers, rematerialised work is merged back and saves no memory.
        "xla_disable_hlo_passes": "cse_barrier_expander",
        # XLA keeps to 256 bits even where the processor has more.
        "xla_cpu_prefer_vector_width": 512,
    }


def jit(
    function: Callable[..., Any], precision: str = "float32", **options: Any
) -> Any:
    """For outermost functions only: compiler options cannot be nested.

    `precision` says what the function computes in, and changes only its speed.
    """
    return jax.jit(function, compiler_options=compiler_options(precision), **options)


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
