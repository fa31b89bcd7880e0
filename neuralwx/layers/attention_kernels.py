"""Masked dense attention within tiles: plain XLA, and the fused kernels of accelerators."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Bool, Float

from neuralwx.layers.linear import precision_for, widen

# Queries come already scaled.
Queries = Float[Array, "tile head query feature"]
Keys = Float[Array, "tile head key feature"]
Mask = Bool[Array, "tile key query"]
Kernel = Callable[..., Array]  # (queries, keys, values, mask) → outputs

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


@jax.custom_vjp
def plain(queries: Queries, keys: Keys, values: Keys, mask: Mask) -> Queries:
    """Laid out for a CPU, in both passes.

    Keys are on the outer axis, so reductions take whole vectors of queries at a time.
    Only small arrays are transposed: a product with a large transposed one runs at a
    third of the speed.
    """
    weights, total = _weights(queries, keys, mask)
    outputs = _product("thkf,thkq->thfq", values, weights) / total
    return outputs.swapaxes(2, 3).astype(queries.dtype)


def _plain_backward(inputs: tuple[Array, ...], cotangents: Queries) -> tuple[Any, ...]:
    queries, keys, values, mask = inputs
    weights, total = _weights(queries, keys, mask)
    cotangents = (cotangents / total.swapaxes(2, 3)).astype(queries.dtype)
    of_weights = _scores(cotangents, values)
    mean = (weights * of_weights).sum(axis=2, keepdims=True) / total
    of_logits = (weights * (of_weights - mean)).astype(queries.dtype)
    gradients = (
        _product("thkf,thkq->thfq", keys, of_logits).swapaxes(2, 3),
        _product("thkq,thqf->thkf", of_logits, queries),
        _product("thkq,thqf->thkf", weights.astype(queries.dtype), cotangents),
    )
    return *(x.astype(queries.dtype) for x in gradients), None


plain.defvjp(lambda *inputs: (plain(*inputs), inputs), _plain_backward)


def _weights(queries: Queries, keys: Keys, mask: Mask) -> tuple[Array, Array]:
    """The softmax's numerators and their sum."""
    logits = jnp.where(mask[:, None], _scores(queries, keys), _MASKED)
    weights = jnp.exp(logits - logits.max(axis=2, keepdims=True))
    return weights, weights.sum(axis=2, keepdims=True)


def _scores(queries: Queries, keys: Keys) -> Float[Array, "tile head key query"]:
    transposed = jax.lax.optimization_barrier(queries.swapaxes(2, 3))
    return _product("thkf,thfq->thkq", keys, transposed)


def _product(axes: str, first: Array, second: Array) -> Array:
    """Behind a barrier, so that the compiler folds no later transposition into it."""
    product = jnp.einsum(
        axes,
        first,
        second.astype(first.dtype),
        precision=precision_for(first),
        preferred_element_type=widen(first).dtype,
    )
    return jax.lax.optimization_barrier(product)


def cudnn_flash(queries: Queries, keys: Keys, values: Keys, mask: Mask) -> Queries:
    return jax.nn.dot_product_attention(
        queries.swapaxes(1, 2),
        keys.swapaxes(1, 2),
        values.swapaxes(1, 2),
        mask=mask.swapaxes(1, 2)[:, None],
        scale=1.0,
        implementation="cudnn",
    ).swapaxes(1, 2)


def tpu_flash(queries: Queries, keys: Keys, values: Keys, mask: Mask) -> Queries:
    from jax.experimental.pallas.ops.tpu import flash_attention

    names = flash_attention.BlockSizes.__dataclass_fields__
    sizes = flash_attention.BlockSizes(
        **dict.fromkeys(names, FUSED_BLOCK) | {"block_b": 1}
    )
    bias = jnp.where(mask.swapaxes(1, 2)[:, None], 0, _MASKED).astype(queries.dtype)
    bias = jnp.repeat(bias, queries.shape[1], axis=1)
    return flash_attention.flash_attention(
        queries, keys, values, bias, block_sizes=sizes
    )


def _has_cudnn_attention() -> bool:
    """It needs an NVIDIA GPU of Ampere's generation or later."""
    device = jax.local_devices()[0]
    is_nvidia = "cuda" in device.client.platform_version
    return is_nvidia and float(device.compute_capability) >= 8
