"""Creating and running primitives on tensors, with a reorder wherever two layouts differ."""

import math
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from opharness import Unsupported
from opharness.devices.onednn import _binding as dnnl
from opharness.devices.onednn.tensor import (
    broadcast,
    bytes_of,
    constant,
    empty,
    span,
    strides_of,
    view,
)
from opharness.dtypes import DTYPES, Array

DATA_TYPES = {
    DTYPES["float32"]: dnnl.f32,
    DTYPES["bfloat16"]: dnnl.bf16,
    DTYPES["float16"]: dnnl.f16,
    DTYPES["int32"]: dnnl.s32,
    DTYPES["int8"]: dnnl.s8,
    DTYPES["uint8"]: dnnl.u8,
    DTYPES["bool"]: dnnl.u8,
}
TAKE_GAPS = (
    "eltwise_forward",
    "eltwise_backward",
    "binary",
    "reduction",
    "matmul",
    "concat",
    "sum",
)
"""The others get any order of axes, but no gaps: several accept gaps and then ignore them."""
SMALL = 1024
"""Tensors of up to so many elements are left to oneDNN's scalar code."""
OVERREAD = 64
"""Zero bytes after a buffer of ours, so a primitive that reads too far gives the same each time."""


class Memory(NamedTuple):
    """Bytes in a layout of oneDNN's, which strides may be unable to express."""

    desc: dnnl.Desc
    buffer: Array


class Step(NamedTuple):
    primitive: dnnl.Primitive
    arguments: dict[int, Memory]


@dataclass(frozen=True)
class Call:
    """One call of a kernel: the threads that it may use, and the primitives that it ran."""

    threads: int
    steps: list[Step] = field(default_factory=list)


CALL: ContextVar[Call] = ContextVar("call")


def describe(x: Array, layout: int | tuple[int, ...] | None = None) -> dnnl.Desc:
    """A tensor's shape and dtype, with a format tag, with strides, or else dense."""
    if x.dtype not in DATA_TYPES:
        raise Unsupported(f"oneDNN has no {x.dtype} on a CPU")
    return _desc(x.shape or (1,), DATA_TYPES[x.dtype], layout)


@lru_cache(maxsize=256)
def _desc(shape: tuple[int, ...], dtype: int, layout: int | tuple[int, ...] | None) -> dnnl.Desc:
    dense = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return dnnl.Desc(shape, dtype, layout or dense)


def any_layout(x: Array) -> dnnl.Desc:
    return describe(x, dnnl.format_tag_any)


def _in_place(x: Array) -> Memory | None:
    """A tensor's own memory; None for strides that oneDNN refuses, such as interleaved rows."""
    try:
        return Memory(describe(x, None if x.flags.c_contiguous else strides_of(x)), bytes_of(x))
    except dnnl.Error:
        return None


def _strided(kind: str, x: Array) -> dnnl.Desc:
    """A stride of 0 is for reorders only: other primitives copy their layouts to outputs."""
    if x.flags.c_contiguous:
        return describe(x)
    strides = strides_of(x)
    honoured = all(strides) and (kind in TAKE_GAPS or span(x) == x.size)
    if kind == "matmul":  # oneDNN requires one of the two matrix axes to be contiguous
        honoured = honoured and 1 in strides[-2:]
    return describe(x, strides if honoured else None)


def slow(primitive: dnnl.Primitive, *parameters: Any) -> bool:
    """Whether it is oneDNN's scalar reference code, on tensors that are worth a reorder."""
    large = any(isinstance(x, np.ndarray) and x.size > SMALL for x in parameters)
    return large and "ref" in primitive.implementation


def create(kind: str, *parameters: Any, **settings: Any) -> dnnl.Primitive:
    """A primitive for tensors as they lie or, if oneDNN has none or a slow one, for dense ones."""

    def attempt(form: Any) -> dnnl.Primitive:
        def described(value: Any) -> Any:
            if isinstance(value, list):
                return [described(item) for item in value]
            return form(value) if isinstance(value, np.ndarray) else value

        made: dnnl.Primitive = getattr(dnnl, kind)(
            *map(described, parameters), threads=CALL.get().threads, **settings
        )
        return made

    with suppress(dnnl.Error):
        if not slow(primitive := attempt(partial(_strided, kind)), *parameters):
            return primitive
    try:
        return attempt(describe)
    except dnnl.Unimplemented as error:
        raise Unsupported(str(error)) from None


def _execute(primitive: dnnl.Primitive, arguments: dict[int, Memory]) -> None:
    primitive.execute({arg: memory.buffer for arg, memory in arguments.items()})
    CALL.get().steps.append(Step(primitive, arguments))


def _reorder(source: Memory, target: Memory) -> None:
    primitive = create("reorder", source.desc, target.desc)
    _execute(primitive, {dnnl.ARG_SRC: source, dnnl.ARG_DST: target})


def copy(x: Array, out: Array) -> Array:
    """A reorder, which also broadcasts and converts."""
    if out.size:
        x = x if x.shape == out.shape else broadcast(x, out.shape)
        source, target = _in_place(x), _in_place(out)
        if source and target:
            _reorder(source, target)
        else:
            _, axis = min((n, axis) for axis, n in enumerate(out.shape) if n > 1)
            for parts in zip(np.moveaxis(x, axis, 0), np.moveaxis(out, axis, 0)):
                copy(*parts)
    return out


def fill(out: Array, value: float) -> None:
    copy(constant(value, out.dtype), out)


def _dense(x: Array) -> Array:
    return x if x.flags.c_contiguous else copy(x, empty(x.shape, x.dtype))


def widened(x: Array) -> Array:
    return x if x.dtype == np.float32 else copy(x, empty(x.shape))


def reshaped(x: Array, shape: tuple[int, ...]) -> Array:
    """An input in another shape: a view if the strides allow it."""
    try:
        return view(x, shape)
    except ValueError:
        return view(_dense(x), shape)


def _allocate(desc: dnnl.Desc) -> Memory:
    buffer = empty((desc.nbytes + OVERREAD,), np.uint8)
    buffer[-OVERREAD:] = 0
    return Memory(desc, buffer[:-OVERREAD])


def workspace(forward: dnnl.Primitive) -> Memory | None:
    """What a forward primitive leaves for the backward one, if anything."""
    desc = forward.desc(dnnl.ARG_WORKSPACE)
    return _allocate(desc) if desc.rank else None


def run(primitive: dnnl.Primitive, numbered: dict[int, Array] | None = None, **named: Any) -> None:
    """Arguments go by oneDNN's names (`src`, `diff_dst`) or numbers; None is left out."""
    given = {getattr(dnnl, f"ARG_{name.upper()}"): x for name, x in named.items() if x is not None}
    arguments, results = {}, []
    for arg, x in (given | (numbered or {})).items():
        own = x if isinstance(x, Memory) else _in_place(x) or _in_place(_dense(x))
        assert own is not None
        wanted = primitive.desc(arg)
        if own.desc == wanted:
            arguments[arg] = own
            continue
        arguments[arg] = staged = _allocate(wanted)
        if primitive.writes(arg):
            results.append((staged, own))
        else:
            _reorder(own, staged)
    _execute(primitive, arguments)
    for result, own in results:
        _reorder(result, own)
