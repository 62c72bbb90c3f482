"""A model's inputs: read from a file, or generated to suit the ops that use them."""

import math
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from opharness.dtypes import Array, is_float
from opharness.errors import InvalidCall, UsageError
from opharness.models.model import Model
from opharness.programs.graph import Node, Value
from opharness.slots import leaves

Use = tuple[Node, str]
"""A node, and the slot in which it reads a value."""


def _uses(value: Value, readers: Mapping[str, list[Use]]) -> Iterator[Use]:
    """The uses of a value, and of the integers that are computed from it."""
    queue, seen = [value], {value.name}
    while queue:
        for node, slot in readers.get(queue.pop().name, ()):
            yield node, slot
            for out in leaves(node.outputs).values():
                if out.dtype.kind in "iu" and slot != "index" and out.name not in seen:
                    seen.add(out.name)
                    queue.append(out)


def _choices(node: Node, slot: str) -> int | None:
    """How many values are valid in this slot, if it is an index."""
    if slot not in ("index", "label"):
        return None
    if "num_classes" in node.attrs:
        return int(node.attrs["num_classes"])
    table = next(node.inputs[name] for name in ("logits", "x", "weight") if name in node.inputs)
    return int(table.shape[node.attrs.get("axis", 0)])


def _mask(shape: tuple[int, ...]) -> Array:
    """Ones, but for padding at the end of the last of several rows."""
    mask = np.ones(shape)
    if len(shape) > 1 and shape[0] > 1:
        mask[-1, ..., shape[-1] - shape[-1] // 4 :] = 0
    return mask


def _integers(value: Value, uses: list[Use], rng: np.random.Generator, plain: bool) -> Array:
    name, shape = value.name.lower(), value.shape
    limit = min((n for use in uses if (n := _choices(*use))), default=None)
    counting = np.arange(value.size).reshape(shape)
    if "position" in name and shape:
        return counting % min(shape[-1], limit or shape[-1])
    if limit:
        distinct = any(node.op.name == "scatter" for node, _ in uses)
        return counting % limit if distinct else rng.integers(1 if plain else limit, size=shape)
    if value.dtype.itemsize == 1:  # quantised data, or an image
        return rng.integers(256, size=shape).astype(np.uint8).view(value.dtype)
    return rng.integers(1, 2 if plain else 9, shape)


def _generated(
    value: Value, uses: list[Use], rng: np.random.Generator, weight: bool, plain: bool
) -> Array:
    shape = value.shape
    if "mask" in value.name.lower():
        return _mask(shape)
    if value.dtype == np.bool_:
        return rng.random(shape) < 0.8
    if not is_float(value):
        return _integers(value, uses, rng, plain)
    convolves = any(node.op.name.startswith("conv") for node, _ in uses)
    terms = max(math.prod(shape[1:] if convolves else shape[:-1]), 1) if weight else 1
    if plain or any(slot == "variance" for _, slot in uses):
        return rng.uniform(0.25, 1, shape) / terms
    return rng.standard_normal(shape) / math.sqrt(terms)


def _sound(model: Model, feed: Mapping[str, Array]) -> bool:
    try:
        return not any(np.isnan(y).any() for y in model.reference(feed) if is_float(y))
    except InvalidCall:
        return False


def completed(model: Model, given: Mapping[str, Array], seed: int) -> dict[str, Array]:
    """The given inputs, and generated ones for the rest: plainer ones if the first give NaN."""
    readers: dict[str, list[Use]] = {}
    for node in model.nodes:
        for slot, value in leaves(node.inputs).items():
            readers.setdefault(value.name, []).append((node, slot))
    kept = {
        name: _converted(x, model.inputs[name]) for name, x in given.items() if name in model.inputs
    }

    def feed(plain: bool) -> dict[str, Array]:
        rng, arrays = np.random.default_rng(seed), dict(kept)
        for name, value in model.inputs.items():
            if name not in kept:
                x = _generated(value, [*_uses(value, readers)], rng, name in model.weights, plain)
                arrays[name] = np.asarray(x).astype(value.dtype)
        return arrays

    first = feed(plain=False)
    if len(first) == len(kept) or _sound(model, first):
        return first
    second = feed(plain=True)
    return second if _sound(model, second) else first


def _converted(x: Any, value: Value) -> Array:
    """A file may hold any float dtype for floats, and any dtype that keeps an integer's value."""
    if x.dtype.kind in "biuf":
        with np.errstate(all="ignore"):
            converted = x.astype(value.dtype)
        if is_float(value) or np.array_equal(converted, x):
            return converted
    raise UsageError(
        f"the input {value.name!r} is {value.dtype}, and these {x.dtype} values are not"
    )
