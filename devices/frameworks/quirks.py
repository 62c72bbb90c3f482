"""Where a framework differs from the references: its bugs and its conventions, as data."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from opharness import Case, KnownFailure
from opharness.devices.frameworks.spelling import axes
from opharness.dtypes import DTYPES, FLOATS, FORMATS, Array, is_float, widen

SIXTEEN = ("float16", "bfloat16")


@dataclass(frozen=True)
class Quirk:
    """Some cases of some ops, and what the framework does with them."""

    ops: str
    """Names, separated by spaces. A backward kernel is `f_grad`."""
    reason: str
    where: Callable[[Case], Any]
    dtypes: tuple[str, ...] = FLOATS
    run: bool = True
    """False for a bug that ends the process or all but hangs it."""
    composite: bool = False
    """The bug shows only when the op runs as primitives."""
    kinds: str = "values"
    """How a bug's cases fail, separated by spaces."""
    outputs: str = ""
    """The outputs that it spoils, separated by spaces; by default any."""
    releases: str = ""
    """A version specifier, such as `<2.16`. It has no upper bound until a release has the fix."""
    devices: tuple[str, ...] | None = None
    """The device types or CPU features that have it; by default `cpu`, or any for a convention."""

    def covers(self, case: Case) -> bool:
        if case.dtype not in self.dtypes or case.op.name not in self.ops.split():
            return False
        with np.errstate(all="ignore"):
            return bool(np.any(self.where(case)))

    def list_known_failures(
        self, source: str, is_library_kernel: Callable[[str, str], bool]
    ) -> Iterator[KnownFailure]:
        forward, backward = ("fw_comp", "rev_comp") if self.composite else ("output", "grad")
        for op in self.ops.split():
            yield KnownFailure(
                op=op.removesuffix("_grad"),
                check=backward if op.endswith("_grad") else forward,
                where=lambda case: (
                    self.covers(case) and is_library_kernel(case.op.name, case.dtype)
                ),
                kinds=self.kinds.split(),
                outputs=self.outputs.split(),
                reason=self.reason,
                run=self.run,
                source=source,
            )


@dataclass(frozen=True)
class Quirks:
    bugs: tuple[Quirk, ...] = ()
    """They run as known failures. `docs/findings.md` has an example of each."""
    conventions: tuple[Quirk, ...] = ()
    """Cases that the framework defines otherwise, or leaves undefined. They are excluded."""
    narrow: str = ""
    """The 16-bit kernels with 16-bit intermediate values, as patterns for `op` or `op:dtype`."""
    single: str = ""
    """The ops whose float64 kernels hold attributes, constants or a step in float32."""

    def select(self, version: str, device_type: str, *features: str) -> "Quirks":
        """Those of one version of the library, on one device type with some CPU features."""
        release = Version(version).base_version

        def select_from(quirks: tuple[Quirk, ...], default_device: str) -> tuple[Quirk, ...]:
            return tuple(
                quirk
                for quirk in quirks
                if release in SpecifierSet(quirk.releases)
                and {device_type, *features}.intersection(quirk.devices or [default_device])
            )

        return replace(
            self,
            bugs=select_from(self.bugs, "cpu"),
            conventions=select_from(self.conventions, device_type),
        )


def values(case: Case, name: str = "x") -> Array:
    """An input, with floats in float64."""
    return widen(case.inputs[name])


def largest(case: Case) -> float:
    """The largest finite number that the kernel computes with."""
    return FORMATS[DTYPES["float64" if case.dtype == "float64" else "float32"]].largest


def has_nan(case: Case) -> bool:
    return any(np.isnan(x).any() for x in case.arrays.values() if is_float(x))


def has_infinity(case: Case) -> bool:
    return any(np.isinf(x).any() for x in case.arrays.values() if is_float(x))


def gap(case: Case, name: str = "x") -> Array:
    """How far each element lies below the largest along the case's axis."""
    x = values(case, name)
    return np.fmax.reduce(x, case.attrs["axis"], keepdims=True, initial=-np.inf) - x


def reduced(case: Case) -> list[int]:
    """The lengths of the axes that the case's `axis` names."""
    shape = case.shapes["x"]
    return [shape[axis] for axis in axes(case.attrs["axis"], len(shape))]


def count_rows(case: Case) -> int:
    """For a row norm, the number of rows."""
    return math.prod(case.shapes["x"][: case.attrs["begin_norm_axis"]])


def counts_past_half(ops: str) -> Quirk:
    reason = "a sum of that many ones overflows float16"
    return Quirk(ops, reason, lambda case: math.prod(reduced(case)) > 65000, ("float16",))


def roundoff(case: Case) -> float:
    return FORMATS[DTYPES[case.dtype]].roundoff


def offset(case: Case) -> Array:
    """For a norm, each set of statistics' mean over its standard deviation."""
    x, attrs = values(case), case.attrs
    if "begin_norm_axis" in attrs:
        rows = x.reshape(-1, math.prod(x.shape[attrs["begin_norm_axis"] :]))
    else:
        x = x if attrs["data_layout"] == "NCHW" else np.moveaxis(x, -1, 1)
        batched = "momentum" in attrs
        sets = attrs.get("groups", x.shape[1]) * (1 if batched else len(x))
        rows = (x.swapaxes(0, 1) if batched else x).reshape(sets, x.size // max(sets, 1))
    if not rows.size:
        return np.zeros(0)
    return np.abs(rows.mean(1)) / np.sqrt(rows.var(1) + attrs["epsilon"])


def is_empty(case: Case) -> bool:
    return any(x.size == 0 for x in case.arrays.values())


def nearest_in_float32(ops: str, source: Callable[[Array, Array, Array], Array]) -> Quirk:
    """`source(i, old, new)` is the library's formula for where output i comes from."""

    def where(case: Case) -> bool:
        for old, new in zip(case.shapes["x"][2:], case.attrs["size"]):
            steps = np.arange(new)
            spots = source(steps.astype(np.float32), np.float32(old), np.float32(new))
            if case.attrs["mode"] == "nearest" and (spots.astype(int) != steps * old // new).any():
                return True
        return False

    return Quirk(ops, "a source index is rounded down from a float32", where)


_FACTORS: dict[str, Callable[..., Array]] = {
    "reciprocal_grad": lambda x: x**-2,
    "rsqrt_grad": lambda x: x**-1.5,
    "tan_grad": lambda x: np.tan(x) ** 2,
    "divide_grad": lambda x, y: np.fmax(np.abs(x / y), 1) * np.fmax(np.abs(1 / y), 1),
    "atan_grad": np.square,
    "silu_grad": np.abs,
    "mish_grad": np.abs,
    "gelu_grad": lambda x: x**3,
    "multiply_grad": lambda x, y: np.fmax(np.abs(x), np.abs(y)),
    "fmod_grad": np.divide,
    "remainder_grad": np.divide,
    "atan2_grad": lambda x, y: x * x + y * y + 2 / (x * x + y * y),
    "pow_grad": lambda x, y: 4 * np.fmax(np.abs(x**y), np.abs(x ** (y - 1)) * (x != 0)),
}
"""The largest factor in each backward formula, from the forward op's inputs."""


def overflows_half(ops: str, *, summed: bool = False) -> Quirk:
    """For these ops' gradients. With `summed`, the sum for a broadcast input is in float16 too."""

    def where(case: Case) -> Any:
        g, *inputs = (values(case, name) for name in case.inputs)
        terms = np.abs(_FACTORS[case.op.name](*inputs)) * np.maximum(np.abs(g), 1)
        count = g.size // max(min(x.size for x in inputs), 1) if summed else 1
        return (terms > 2**15).any() or (count > 1 and np.nansum(terms) * count > 2**15 * g.size)

    names = " ".join(f"{op}_grad" for op in ops.split())
    return Quirk(names, "the backward formula overflows float16 on the way", where, ("float16",))


STALLS = Quirk(
    "scatter_add gather_grad take_along_axis_grad embedding_grad",
    "a long sum stalls in 16 bits",
    lambda c: np.unique(c.inputs["index"], return_counts=True)[1] * roundoff(c) > 0.5,
    SIXTEEN,
)
ELU_CANCELS = Quirk("elu", "exp(x) - 1 cancels", lambda c: (values(c) < 0) & (values(c) > -0.5))
NAN_UNORDERED = Quirk("argmax argmin", "NaN has no place in the order", has_nan)
FINITE_BOUNDS = Quirk(
    "clip", "a bound that is not given is the largest finite number", has_infinity
)
