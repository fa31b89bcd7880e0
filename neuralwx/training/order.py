"""The order of examples: a pure function of the seed and of how many have been consumed."""

import itertools
from collections.abc import Iterator, Sequence

import grain
import numpy as np

from neuralwx.training.stages import Source


def shuffled(
    source: Source, batch_size: int, seed: Sequence[int], consumed: int
) -> Iterator[np.ndarray]:
    """Endless batches of indices, reshuffled on each pass, after the first `consumed`.

    A source whose examples are cheap to read only group by group may have `pools`: the
    group of each example, and how many groups it can hold. So many are then drawn at a
    time, and all their examples shuffled.
    """
    if pools := getattr(source, "pools", None):
        indices = _pooled(pools, seed, consumed)
    else:
        order = grain.MapDataset.range(len(source))
        order = order.seed(int(np.random.SeedSequence(seed).generate_state(1)[0]))
        indices = map(order.shuffle().repeat().__getitem__, itertools.count(consumed))
    while True:
        yield np.fromiter(indices, int, batch_size)


def _pooled(
    pools: tuple[np.ndarray, int], seed: Sequence[int], consumed: int
) -> Iterator[int]:
    (names, groups), held = np.unique(pools[0], return_inverse=True), pools[1]
    first_pass, skipped = divmod(consumed, len(groups))
    for each in itertools.count(first_pass):
        rng = np.random.default_rng([*seed, each])
        turns = rng.permutation(len(names)) % -(-len(names) // held)
        yield from np.lexsort([rng.random(len(groups)), turns[groups]])[skipped:]
        skipped = 0
