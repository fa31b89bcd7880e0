"""What a program asks of each device: arithmetic, and traffic between devices.

XLA's own cost analysis counts the body of a loop once, so these count for themselves.
"""

import functools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax.extend.core import ClosedJaxpr, Jaxpr
from jax.interpreters.partial_eval import dce_jaxpr

_COLLECTIVE = re.compile(
    r"= (?P<result>.+?) (?P<kind>all-reduce|all-gather|reduce-scatter|all-to-all|"
    r"collective-permute)(?P<start>-start)?\("
)
_ARRAY = re.compile(r"(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)]")
_CALLED = re.compile(r"(?:body|calls|to_apply|\w+_computations?)=({[^}]*}|%[\w.-]+)")
_TRIPS = re.compile(r'"known_trip_count":{"n":"(\d+)"')


class Collective(NamedTuple):
    """Attributes:
    values, size: the elements and the bytes of its result on one device.
    group: the devices that take part.
    times: that it runs.
    """

    kind: str
    values: int
    size: int
    group: int
    times: int

    @property
    def sent_bytes(self) -> float:
        """By one device in all, with the usual ring algorithms."""
        others = (self.group - 1) / self.group
        share = {
            "all-reduce": 2 * others,
            "reduce-scatter": self.group - 1,
            "collective-permute": 1,
        }.get(self.kind, others)
        return self.times * self.size * share


def collectives(program: str, devices: int) -> list[Collective]:
    """Those in the text of a compiled program."""
    bodies = dict(
        re.findall(r"^(?:ENTRY )?(%\S+) .*{\n((?:  .*\n)*)", program, re.MULTILINE)
    )

    @functools.cache
    def within(name: str) -> list[Collective]:
        found = []
        for line in bodies.get(name, "").splitlines():
            line = re.sub(r'op_name="[^"]*"', "", line)
            if match := _COLLECTIVE.search(line):
                found.append(_collective(match, line, devices))
            trips = int(count[1]) if (count := _TRIPS.search(line)) else 1
            for called in re.findall(r"%[\w.-]+", " ".join(_CALLED.findall(line))):
                found += [x._replace(times=x.times * trips) for x in within(called)]
        return found

    return within(re.findall(r"^ENTRY (%\S+)", program, re.MULTILINE)[0])


def _collective(match: re.Match[str], line: str, devices: int) -> Collective:
    arrays = [
        (math.prod(map(int, filter(None, shape.split(",")))), max(int(bits or 8), 8))
        for bits, shape in _ARRAY.findall(match["result"])
    ]
    if match["start"] and match["kind"] != "all-reduce":
        # Its result also holds its operands, and perhaps two counters.
        arrays = [x for x in arrays if x != (1, 32)] or arrays
        arrays = arrays[len(arrays) // 2 :]
    values, size = sum(n for n, _ in arrays), sum(n * bits // 8 for n, bits in arrays)
    return Collective(match["kind"], values, size, _group_size(line) or devices, 1)


def _group_size(line: str) -> int:
    """XLA lists the devices of each group, or gives a shape, or names axes of a mesh."""
    if listed := re.search(r"replica_groups={{([\d,]+)}", line):
        return listed[1].count(",") + 1
    if shaped := re.search(r"replica_groups=\[\d+,(\d+)]", line):
        return int(shaped[1])
    if named := re.search(r"replica_groups=mesh\[(.*?)].*?{(.*?)}", line):
        sizes = dict(re.findall(r"'(\w+)'=(\d+)", named[1]))
        axes = re.findall(r"'(\w+)'(?::\(\d+\)(\d+))?", named[2])
        return math.prod(int(part or sizes[name]) for name, part in axes)
    return 0


def matrix_operations(program: ClosedJaxpr) -> int:
    """The multiplications and additions of its products and convolutions, on all devices."""
    used, _ = dce_jaxpr(program.jaxpr, [True] * len(program.jaxpr.outvars))
    return _count(used)


def _count(jaxpr: Jaxpr) -> int:
    total = 0
    for equation in jaxpr.eqns:
        name, parameters = equation.primitive.name, equation.params
        if name in ("dot_general", "conv_general_dilated"):
            shape: Any = equation.invars[1].aval.shape  # type: ignore[attr-defined]
            axes = parameters["dimension_numbers"]
            summed = axes[0][1] if name == "dot_general" else axes.rhs_spec[1:]
            results = math.prod(equation.outvars[0].aval.shape)  # type: ignore[attr-defined]
            total += 2 * results * math.prod(shape[axis] for axis in summed)
        inner = list(map(_count, _inner_programs(parameters)))
        times = parameters["length"] if name == "scan" else 1
        if name == "shard_map":
            sizes = parameters["mesh"].shape
            times = math.prod(sizes[axis] for axis in parameters["newly_manual_axes"])
        total += times * (max(inner) if name == "cond" else sum(inner))
    return total


def _inner_programs(parameters: dict[str, Any]) -> Iterator[Jaxpr]:
    for value in parameters.values():
        for each in value if isinstance(value, tuple) else (value,):
            if isinstance(each, ClosedJaxpr | Jaxpr):
                yield each.jaxpr if isinstance(each, ClosedJaxpr) else each
