"""The calls that go with one draw: other layouts, tensor attributes, and a call to follow it."""

import math
import random
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from opharness.case import Case
from opharness.cases.draw import Draw
from opharness.checking.expect import reference
from opharness.dtypes import is_float
from opharness.errors import InvalidCall
from opharness.layouts import layouts_for
from opharness.slots import each, leaves, refill

_BY_SIZE = (
    (64, 1, 3),
    (512, 2, 3),
    (8192, 3, 4),
    (1 << 15, 3, 7),
    (1 << 18, 2, 8),
    (math.inf, 1, 20),
)
"""Up to so many input elements: the number of other layouts, and the odds to 4 against an extra
call, which costs another reference.
"""


def variants_of(
    case: Case, draw: Draw, rng: random.Random, seen: dict[str, list[Any]]
) -> Iterator[Case]:
    """The contiguous case, then the same call in other layouts."""
    size = sum(array.size for array in case.arrays.values())
    layout_count, idle = next((count, idle) for most, count, idle in _BY_SIZE if size <= most)
    extra = draw.pick("extra", ("values", "attrs", "attrs", "broadcast", *["nothing"] * idle))
    then = (
        {} if extra == "values" else _neighbour(case, size, rng, seen) if extra == "attrs" else None
    )
    if then is None and "axis" in seen and size <= 100 and "+" not in case.values:
        then = _twin_axis(case)
    # A random op must heed its seed.
    if case.op.audit and "seed" in seen and (then is None or draw.recipe.long):
        then = {"seed": case.attrs["seed"] ^ 1}
    for name, values in seen.items():
        if case.attrs[name] not in values and len(values) < 16:
            values.append(case.attrs[name])
    case = replace(case, poison=draw.pick("poison", (0, 0, 1)))
    # Where a call takes longer than the case around it, its layouts mostly do as its repeats.
    yield replace(case, then=then, repeat=size <= 8192 or then is not None or extra != "nothing")

    case = replace(case, repeat=False, variant=True)
    for layouts in _layouts(case, draw, layout_count):
        yield replace(case, layouts=layouts)
    names = tuple(name for name in case.op.tensor_attrs if case.attrs[name] is not None)
    if names and (size <= 8192 or extra == "attrs"):
        yield replace(case, tensor_attrs=names)
    wrt = [name for name in (case.op.forward or case.op).wrt if case.inputs[name] is not None]
    if case.op.forward and len(wrt) > 1 and extra == "nothing":
        yield replace(case, no_grad_set=(draw.pick("no_grad_set", wrt),), key=f"{case.key}n")
    if extra == "broadcast" or (size > 1 and _is_ones(case.inputs.get("out_grad"))):
        yield from _broadcast(case, draw.pick, rng, as_it_is=extra != "broadcast")
    if size <= 16384 and "+" not in case.values:
        yield from _shared(case, draw)


def _is_ones(x: Any) -> bool:
    return isinstance(x, np.ndarray) and x.size > 1 and x.flat[0] == 1 and bool((x == 1).all())


def _layouts(case: Case, draw: Draw, count: int) -> list[dict[str, str]]:
    """Layouts for one operand at a time, the larger ones more often, and for all at once."""
    options = {label: layouts_for(array.shape) for label, array in case.arrays.items()}
    labels = [label for label in options if options[label]]
    if not labels:
        return []
    largest = max(case.arrays[label].size for label in labels)
    large = [label for label in labels if 4 * case.arrays[label].size > largest]
    found: list[dict[str, str]] = []
    for i in range(count):
        who = draw.pick(
            f"operand {i}", [*labels, *large, *["all"] * len(large)] if labels[1:] else labels
        )
        names = options[large[0] if who == "all" else who]
        name = draw.pick(
            f"layout {i}", [n for n in names if {who: n} not in found] or ["misaligned"]
        )
        layouts = {k: name for k in labels if who in (k, "all") and name in options[k]}
        found += [layouts] * (layouts not in found)
    # Libraries have whole kernels for images in this layout.
    images = [k for k in large if case.arrays[k].ndim > 3 and "channels_last" in options[k]]
    if images and largest > 64:
        chosen = draw.pick("image operand", [images, *([k] for k in images if images[1:])])
        layouts = dict.fromkeys(chosen, "channels_last")
        found += [layouts] * (layouts not in found)
    return found


def _broadcast(
    case: Case, pick: Callable[..., Any], rng: random.Random, *, as_it_is: bool
) -> Iterator[Case]:
    """The case with one operand expanded from fewer values, by strides of 0."""
    if as_it_is:
        yield replace(case, layouts={"out_grad": "broadcast"})
        return
    labels = [k for k, x in case.arrays.items() if x.size > 1 and is_float(x)]
    if not labels or "+" in case.values:
        return
    label = pick("expanded", labels)
    array = case.arrays[label]
    axis = rng.choice([axis for axis, n in enumerate(array.shape) if n > 1])
    expanded = np.broadcast_to(array.take([-1], axis), array.shape).copy()
    inputs = refill(case.inputs, case.arrays | {label: expanded})
    if label.startswith("out_grad") or _still_fair(case, inputs):
        yield replace(case, inputs=inputs, layouts={label: "broadcast"})


def _shared(case: Case, draw: Draw) -> Iterator[Case]:
    """The case with one tensor as both operands, as in `x * x` and `x @ x.T`."""
    op = case.op
    if op.own or op.inputs != ("x", "y") or len(set(case.shapes.values())) > 1:
        return
    inputs = dict.fromkeys(op.inputs, case.inputs["x"])
    if (not op.elementwise or draw.pick("shared", (1, 0, 0))) and _still_fair(case, inputs):
        yield replace(case, inputs=inputs, layouts={"y": "shared"})


def _still_fair(case: Case, inputs: dict[str, Any]) -> bool:
    if case.op.cases.mend is None:
        return True
    assert case.recipe is not None
    draw = Draw(case.dtype, case.op.forward is not None, case.recipe, lambda name, count: 0)
    draw.attrs.update(case.attrs)
    slots = {name: inputs[name] for name in (case.op.forward or case.op).inputs}
    with np.errstate(all="ignore"):
        mended = leaves(dict(zip(slots, case.op.cases.mend(draw, *slots.values()), strict=True)))
    return all(np.array_equal(mended[label], x) for label, x in leaves(slots).items())


def _neighbour(
    case: Case, size: int, rng: random.Random, seen: dict[str, list[Any]]
) -> dict[str, Any] | None:
    """Attributes from earlier cases, which also make a valid call on this case's inputs.

    Values are drawn to suit the axes, so only a tiny case may change an integer attribute.
    """
    changes = [
        {name: value}
        for name, values in seen.items()
        for value in values
        if value != case.attrs[name]
        and (size <= 100 or isinstance(value, (bool, float)) or name == "seed")
    ]
    if case.op.forward:  # the upstream gradient has the output's dtype
        changes = [change for change in changes if "dtype" not in change]
    if not changes or "+" in case.values:
        return None
    change = rng.choice(changes)
    if rng.random() < 0.5:  # a cache's key most often lacks the numbers, such as epsilon
        rng.shuffle(changes)
        change = {k: v for c in changes for k, v in c.items() if isinstance(v, float)} or change
    return change if _is_fair(case, change) else None


def _twin_axis(case: Case) -> dict[str, Any] | None:
    """Another axis of the same length: then no shape tells the two calls apart."""
    axis, x = case.attrs["axis"], case.arrays.get("x")
    if not isinstance(axis, int) or x is None or not -x.ndim <= axis < x.ndim:
        return None
    twins = [i for i, n in enumerate(x.shape) if n == x.shape[axis] > 1 and i != axis % x.ndim]
    return {"axis": twins[0]} if twins and _is_fair(case, {"axis": twins[0]}) else None


def _is_fair(case: Case, change: dict[str, Any]) -> bool:
    """Whether the case's inputs make a valid and fair call with these attributes too."""
    forward, changed = case.op.forward or case.op, replace(case, attrs={**case.attrs, **change})
    inputs = {name: case.inputs[name] for name in forward.inputs}
    try:
        outputs = reference(forward, inputs, changed.attrs)
    except InvalidCall:
        return False
    # As the mean of an empty batch, or the maximum of a window that holds only padding.
    if not all(np.isfinite(y).all() for y in leaves(outputs).values()):
        return False
    out = outputs[forward.outputs[0]]
    if case.op.forward and each(np.shape, out) != each(np.shape, case.inputs["out_grad"]):
        return False
    return _still_fair(changed, inputs)
