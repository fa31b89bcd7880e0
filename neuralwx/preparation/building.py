"""Writes a prepared store block by block, or only describes what it would hold."""

import functools
import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import xarray as xr

from neuralwx.data import stores
from neuralwx.data.moments import pair_starts
from neuralwx.data.opening import Paths, read
from neuralwx.data.paths import draft_of, fingerprint
from neuralwx.data.saving import check_not_an_input, check_output
from neuralwx.data.statistics_files import (
    Manifest,
    block_path,
    measurable,
    measure_block,
    save_arrays,
)
from neuralwx.errors import UserError
from neuralwx.geometry.grids import Grid
from neuralwx.geometry.regridding import regrid
from neuralwx.preparation.census import Census, count_values, take_census
from neuralwx.preparation.draft import Draft, drafting
from neuralwx.preparation.plan import Choices, StorePlan, make_plan
from neuralwx.preparation.tasks import Runner, runner, time_blocks

_FEWEST_PAIRS = 32


def prepare_dataset(
    paths: Paths,
    out: str | os.PathLike,
    *,
    overwrite: bool = False,
    cluster: Any = None,
    progress: bool = True,
    **choices: Any,
) -> Census:
    """Writes a Zarr store that is chunked for training, with its statistics.

    The same call again resumes one that was interrupted, if the data is in files.

    Args:
        paths: As `open_dataset` takes them.
        cluster: A dask scheduler's address, a cluster or a client. Its workers must see
            the same files. Without one, a few threads do the work.
        choices: `grid`, `variables`, `levels`, `period`, `step`, `member`, `static` and
            `rename`, as in `Choices`.

    Returns:
        The gaps, repeated times and NaN that were found.
    """
    if "://" not in os.fspath(out) and Path(out).suffix != ".zarr":
        raise UserError(f"The output {out} must end in .zarr.")
    check_output(out, overwrite)
    chosen = Choices(**choices)
    plan = make_plan(paths, chosen)
    check_not_an_input(out, plan.files or ())
    blocks = time_blocks(plan.data)
    try:
        with (
            runner(cluster, progress) as run,
            drafting(
                os.fspath(out), plan, _identity(plan, chosen, blocks), overwrite
            ) as draft,
        ):
            write = functools.partial(_write_block, plan.data, blocks, plan.grid, draft)
            _complete(run, write, draft.written, len(blocks), "Writing")
            _measure(run, plan, draft)
            counts = (_load(block_path(draft.written, i)) for i in range(len(blocks)))
            census = take_census(plan, counts)
            draft.finish(os.fspath(out), overwrite)
    except OSError as error:
        raise UserError(
            f"Cannot write {out}: {error.strerror or error}. The same command goes on from "
            f"what is in {draft_of(Path(out).expanduser().resolve())}; delete that to give up."
        ) from error
    return census


def survey(plan: StorePlan, *, cluster: Any = None, progress: bool = True) -> Census:
    """Reads all that the plan chooses, and writes nothing."""
    blocks = time_blocks(plan.data)
    count = functools.partial(_count_block, plan.data, blocks)
    with runner(cluster, progress) as run:
        return take_census(
            plan, run(count, range(len(blocks)), len(blocks), "Checking")
        )


def _identity(plan: StorePlan, choices: Choices, blocks: list[slice]) -> str | None:
    """Text that differs whenever two runs might write different chunks."""
    if plan.files is None:
        return None
    renamed = sorted((choices.rename or {}).items())
    options = [choices.grid, choices.period, choices.step, choices.member, renamed]
    contents = [
        (name, x.shape)
        for part in (plan.data, *plan.static)
        for name, x in part.items()
    ]
    levels = plan.data["level"].values.tolist() if "level" in plan.data.dims else []
    facts = [stores.STORE_VERSION, options, contents, levels, blocks[:1]]
    return ascii([*facts, *map(fingerprint, plan.files)])


def _complete(
    run: Runner, work: Callable[[int], None], folder: Path, count: int, title: str
) -> None:
    pending = [i for i in range(count) if not block_path(folder, i).exists()]
    run(work, pending, count, title)


def _count_block(
    data: xr.Dataset, blocks: list[slice], index: int
) -> dict[str, np.ndarray]:
    block = data.isel(time=blocks[index])
    return {str(name): count_values(read(block[[name]])[name]) for name in block}


def _write_block(
    data: xr.Dataset, blocks: list[slice], grid: Grid, draft: Draft, index: int
) -> None:
    block, counts = data.isel(time=blocks[index]), {}
    for name in map(str, block):
        loaded = read(block[[name]])
        counts[name] = count_values(loaded[name])
        field = regrid(loaded, grid).variables[name]
        draft.write(name, field.get_axis_num("time"), blocks[index], field.values)
    save_arrays(
        block_path(draft.written, index), {f"counts {k}": v for k, v in counts.items()}
    )


def _load(path: Path) -> dict[str, np.ndarray]:
    with np.load(path, allow_pickle=False) as arrays:
        return {key.removeprefix("counts "): value for key, value in arrays.items()}


def _measure(run: Runner, plan: StorePlan, draft: Draft) -> None:
    """From the store itself, which holds the very values that training will read."""
    if plan.step is None or not measurable(plan.data):
        return
    firsts = pair_starts(plan.times, plan.step)
    # Training reads the sums of whole blocks, and the frames of the two that its period
    # cuts. This size makes the two costs alike.
    size = max(math.isqrt(len(firsts)), _FEWEST_PAIRS)
    blocks = [firsts[start : start + size] for start in range(0, len(firsts), size)]
    data = draft.open()
    measure = functools.partial(_measure_block, data, blocks, plan.step, draft)
    _complete(run, measure, draft.measured, len(blocks), "Statistics")
    Manifest.of(draft.store, data, plan.step, len(blocks)).save(draft.store)


def _measure_block(
    data: xr.Dataset,
    blocks: list[np.ndarray],
    step: np.timedelta64,
    draft: Draft,
    index: int,
) -> None:
    save_arrays(
        block_path(draft.measured, index), measure_block(data, blocks[index], step)
    )
