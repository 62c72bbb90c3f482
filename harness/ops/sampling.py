"""Random ops. No two generators agree, so a draw is judged by its distribution."""

import math
from typing import Any

import numpy as np

from opharness import ops
from opharness.cases.draw import Draw, Shape, Strategy, Tensor
from opharness.cases.invalid import bad_attr
from opharness.cases.shapes import attributes, plane
from opharness.declare import declare, require
from opharness.dtypes import DTYPES, FORMATS, Array
from opharness.ops import audits
from opharness.ops.casting import from_attr, named_dtype
from opharness.ops.ties import Outputs
from opharness.ops.unary import special
from opharness.tracing.noise import Step
from opharness.tracing.symbol import Symbol

SEEDS = (0, 1, 2, 12345, 2**31 - 1)
_LARGE: dict[str, Any] = {
    "models": ((512, 512), (300, 1001)),
    "effort": 60,
    "cost": lambda rows, columns: 4 * rows * columns,
}


def _kept(x: Array, mask: Array, p: float, training: bool) -> Array:
    return ops.where(mask, x * (1 / (1 - p)) if training and 0 < p < 1 else x, 0.0)


def _dropout(x: Array, p: float, seed: int, training: bool) -> tuple[Array, Array]:
    attrs = ops.uniform.full_attrs({"shape": x.shape, "seed": seed})
    # An op without inputs has no symbol to lead it to the tracer.
    draw = x.apply(ops.uniform, (), attrs) if isinstance(x, Symbol) else ops.uniform(**attrs)
    mask = draw > (float(p) if training and p else -1.0)
    return _kept(x, mask, p, training), mask


def _dropout_noise(step: Step) -> Array:
    """At every element, since the mask is the kernel's own. `1 - p` cancels."""
    p = step.attrs["p"]
    if not (step.attrs["training"] and 0 < p < 1):
        return step.inputs[0].error
    return (np.abs(step.inputs[0].value) * step.u * (2 + 1 / (1 - p)) + step.inputs[0].spread) / (
        1 - p
    )


def _own_mask(
    actual: Outputs, reference: Outputs, x: Array, p: float, training: bool, **_: Any
) -> Outputs:
    return {"out": _kept(x, actual["mask"], p, training), "mask": actual["mask"]}


def _audit_mask(actual: Outputs, x: Array, p: float, training: bool, **_: Any) -> str | None:
    keep = 1 - p if training else 1
    flaw = audits.wrong_rate(actual["mask"], keep) or audits.repeats(actual["mask"], keep)
    return flaw and f"mask: {flaw}"


def _dropped(d: Draw, shape: Shape) -> tuple[Tensor]:
    large = math.prod(shape) > 50_000
    rates = (0.5, 0.1, 0.75) if large else (0.5, 0.1, 0.75, 0.0, 1.0)
    attributes(p=rates, seed=SEEDS, training=(True,) if large else (True, True, True, False))(d)
    return (Tensor(shape),)


@declare(
    plane(_dropped, families=("normal", "positive"), **_LARGE),
    outputs=("out", "mask"),
    grad=lambda g, x, out, p, training, seed: _kept(g, out[1], p, training),
    noise=_dropout_noise,
    decomposition=_dropout,
    nearest=_own_mask,
    audit=_audit_mask,
    tensor_attrs=("p",),
    invalid=(bad_attr("p", -0.1, 1.5),),
)
def dropout(
    x: Array, *, p: float = 0.5, seed: int = 0, training: bool = True
) -> tuple[Array, Array]:
    """Drops each element with probability p, and divides the rest by `1 - p`. `mask` is true
    where one is kept. The backward kernel must use the mask that the forward kernel drew.
    """
    require(0 <= p <= 1, "p must be between 0 and 1")
    mask = np.asarray(np.random.default_rng(seed).random(x.shape) >= p * training)
    return _kept(x, mask, p, training), mask


def _drawn(**options: tuple[Any, ...]) -> Strategy:
    def build(d: Draw, shape: Shape) -> tuple[()]:
        attributes(shape=(shape,), dtype=(d.dtype,), seed=SEEDS, **options)(d)
        return ()

    return plane(build, **_LARGE)


def _own_draw(actual: Outputs, reference: Outputs, **_: Any) -> Outputs:
    return {"out": np.where(np.isfinite(actual["out"]), actual["out"], reference["out"])}


_GENERATOR: dict[str, Any] = {
    "nearest": _own_draw,
    "float_dtypes": from_attr,
    "canonical": named_dtype,
    "tensor_attrs": ("shape",),
}


def _audit_uniform(actual: Outputs, dtype: str, low: float, high: float, **_: Any) -> str | None:
    x, width = actual["out"], high - low
    slack = 4 * FORMATS[DTYPES[dtype]].roundoff * max(abs(low), abs(high))
    if x.size and not low - slack <= x.min() <= x.max() <= high + slack:
        return f"values from {x.min():.6g} to {x.max():.6g} are not between {low} and {high}"
    flaw = audits.wrong_distribution(x, lambda v: np.clip((v - low) / width, 0, 1), lambda v: slack)
    return flaw or audits.repeats(x < low + width / 2, 0.5, slack / width)


@declare(
    _drawn(low=(0.0, -1.0, 0.5), high=(1.0, 3.0)),
    audit=_audit_uniform,
    invalid=(bad_attr("low", 9.0),),
    **_GENERATOR,
)
def uniform(
    *, shape: Shape, dtype: str = "float32", low: float = 0.0, high: float = 1.0, seed: int = 0
) -> Array:
    require(low < high, "low must be below high")
    return np.asarray(np.random.default_rng(seed).uniform(low, high, shape))


def _audit_normal(actual: Outputs, dtype: str, mean: float, std: float, **_: Any) -> str | None:
    z, shift = (actual["out"] - mean) / std, abs(mean) / std
    u = 4 * FORMATS[DTYPES[dtype]].roundoff
    flaw = audits.wrong_distribution(z, special("ndtr"), lambda v: u * (np.abs(v) + shift))
    flaw = flaw or audits.outlier(z, u * (10 + shift))
    return flaw or audits.wrong_spread(z, u * (1 + shift)) or audits.repeats(z < 0, 0.5, u * shift)


@declare(
    _drawn(mean=(0.0, 1.0, -0.5, 12.0), std=(1.0, 0.5, 3.0)),
    audit=_audit_normal,
    invalid=(bad_attr("std", -1.0),),
    **_GENERATOR,
)
def normal(
    *, shape: Shape, dtype: str = "float32", mean: float = 0.0, std: float = 1.0, seed: int = 0
) -> Array:
    require(std > 0, "std must be positive")
    return np.asarray(np.random.default_rng(seed).normal(mean, std, shape))
