"""Masked dense attention within tiles: plain XLA, and the fused kernels of accelerators."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from neuralwx.layers.linear import precision_for, widen

# Queries come already scaled.
Queries = Float[Array, "tile head query feature"]
Keys = Float[Array, "tile head key feature"]
Mask = Bool[Array, "tile key query"]
Kernel = Callable[[Array, Array, Array, Array], Array]

# What the fused kernels need the numbers of queries and keys to be multiples of.
FUSED_BLOCK = 256
_MASKED = -1e30


def choose_kernel(platform: str, queries: Array) -> Kernel:
    """A fused kernel computes in bfloat16, so it is no choice for float32."""
    features = queries.shape[-1]
    if queries.dtype == jnp.bfloat16 and features <= 128 and features % 8 == 0:
        if platform == "tpu":
            return tpu_flash
        if platform == "gpu" and _has_cudnn_attention():
            return cudnn_flash
    return plain


def plain(queries: Queries, keys: Keys, values: Keys, mask: Mask) -> Queries:
    """With keys on the outer axis, along which a CPU reduces whole vectors at a time."""
    options = {
        "precision": precision_for(queries),
        "preferred_element_type": widen(queries).dtype,
    }
    logits = jnp.einsum("thkf,thqf->thkq", keys, queries, **options)
    logits = jnp.where(mask[:, None], logits, _MASKED)
    weights = jnp.exp(logits - jax.lax.stop_gradient(logits.max(axis=2, keepdims=True)))
    totals = jnp.einsum(
        "thkq,thkf->thqf", weights.astype(values.dtype), values, **options
    )
    return (totals / weights.sum(axis=2)[..., None]).astype(queries.dtype)


def cudnn_flash(queries: Queries, keys: Keys, values: Keys, mask: Mask) -> Queries:
    return jax.nn.dot_product_attention(
        *(x.swapaxes(1, 2) for x in (queries, keys, values)),
        mask=_for_each_head(mask, queries),
        scale=1.0,
        implementation="cudnn",
    ).swapaxes(1, 2)


def tpu_flash(queries: Queries, keys: Keys, values: Keys, mask: Mask) -> Queries:
    from jax.experimental.pallas.ops.tpu import flash_attention

    names = flash_attention.BlockSizes.__dataclass_fields__
    sizes = flash_attention.BlockSizes(
        **dict.fromkeys(names, FUSED_BLOCK) | {"block_b": 1}
    )
    bias = jnp.where(_for_each_head(mask, queries), 0, _MASKED).astype(queries.dtype)
    return flash_attention.flash_attention(
        queries, keys, values, bias, block_sizes=sizes
    )


def _for_each_head(mask: Mask, queries: Queries) -> Bool[Array, "tile head query key"]:
    return jnp.repeat(mask.swapaxes(1, 2)[:, None], queries.shape[1], axis=1)


def _has_cudnn_attention() -> bool:
    """It needs an NVIDIA GPU of Ampere's generation or later."""
    device = jax.local_devices()[0]
    is_nvidia = "cuda" in device.client.platform_version
    return is_nvidia and float(device.compute_capability) >= 8
