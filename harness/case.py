"""One call of an op: its inputs, their memory layouts, and its attributes."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from opharness.declare import Op
from opharness.dtypes import Array, dtype_name, is_float
from opharness.layouts import Layout
from opharness.slots import each, leaves

if TYPE_CHECKING:
    from opharness.cases.draw import Recipe

OUTSIDE = ("given", "model")
"""The `values` of a case whose inputs the harness did not draw."""


@dataclass(frozen=True, eq=False, repr=False)
class Case:
    """What a kernel is called with. `where=` filters and `Place.excludes` are given one."""

    op: Op
    dtype: str
    inputs: Mapping[str, Any]
    """By name, in order: NumPy arrays, lists of them, or None."""
    attrs: Mapping[str, Any]
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    """The layout of each input that is not contiguous and aligned."""
    values: str = "given"
    """The value family, such as `mixed+nan`."""
    key: str = ""
    tensor_attrs: tuple[str, ...] = ()
    """The attributes that are passed as tensors."""
    no_grad_set: tuple[str, ...] = ()
    """The inputs whose gradient a backward kernel with that keyword may leave out."""
    given: Mapping[str, Array] = field(default_factory=dict)
    """Outputs that stand in for the reference's."""
    poison: int = 0
    """What surrounds the tensors: 0 for NaN, 1 for a huge number."""
    repeat: bool = True
    """The call is made again."""
    then: Mapping[str, Any] | None = None
    """A call in between, in the same buffers: with these attributes or, if empty, other values."""
    recipe: Recipe | None = None
    variant: bool = False
    """It follows a generated case of the same shapes, in other layouts or with other values."""

    @cached_property
    def arrays(self) -> dict[str, Array]:
        """Every input array, by label; the items of a list input `xs` are `xs.0`, `xs.1`, ..."""
        return leaves(self.inputs)

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        return {label: array.shape for label, array in self.arrays.items()}

    @property
    def contiguous(self) -> bool:
        return all(layout in ("misaligned", "shared") for layout in self.layouts.values())

    @property
    def finite(self) -> bool:
        return all(np.isfinite(x).all() for x in self.arrays.values() if is_float(x))

    @cached_property
    def id(self) -> str:
        """`x=3x67/axis=0/mixed+nan/x:transposed/0-41`: shapes, attributes other than the
        defaults, values, layouts, and the seed and number of the draw.
        """
        defaults = self.op.attrs
        parts = (
            (f"{label}={_shape_text(shape)}" for label, shape in self.shapes.items()),
            (f"{name}={value}" for name, value in self.attrs.items() if value != defaults[name]),
            [self.values + self._specials()],
            (f"{label}:{layout}" for label, layout in self.layouts.items()),
            (f"{name}:tensor" for name in self.tensor_attrs),
            [self.key],
        )
        return "/".join(filter(None, map(",".join, parts))).replace(" ", "")

    def _specials(self) -> str:
        """What a generated case's family would say, so that one pattern covers both."""
        if self.values not in (*OUTSIDE, "shrunk") or self.finite:
            return ""
        floats = filter(is_float, self.arrays.values())
        return "+nan" if any(np.isnan(x).any() for x in floats) else "+inf"

    def __repr__(self) -> str:
        return f"<{self.op.name} {self.dtype} {self.id}>"

    def sequel(self) -> Case | None:
        """The near-identical call that exposes a stale cache."""
        if self.then is None:
            return None
        if self.then:
            return replace(self, attrs={**self.attrs, **self.then}, then=None)
        return replace(self, inputs=each(lambda x: np.array(np.flip(x)), self.inputs), then=None)


def _shape_text(shape: tuple[int, ...]) -> str:
    return "x".join(map(str, shape)) or "scalar"


def main_dtype(op: Op, inputs: Mapping[str, Any], attrs: Mapping[str, Any]) -> str:
    """The dtype under which a place files the kernel for a call: that of its main input."""
    arrays = leaves({k: x for k, x in inputs.items() if k not in ("out_grad", "condition")})
    names = [dtype_name(x.dtype) for x in sorted(arrays.values(), key=is_float, reverse=True)]
    if "dtype" in attrs and "x" not in inputs:
        names = [attrs["dtype"]]
    for name in names:
        if name in op.dtypes:
            return name
    raise op.no_dtype(names[0])
