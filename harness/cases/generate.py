"""An op's generated cases: its strategy crossed with value families, layouts and repeat calls."""

import random
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opharness.case import Case
from opharness.cases.draw import Draw, Pairs, Recipe, Tensor
from opharness.cases.filling import fill
from opharness.cases.sizes import facts, for_dtype, level_named, plan, thinned
from opharness.cases.values import FORWARD_ONLY, Source
from opharness.cases.variants import variants_of
from opharness.checking.expect import first_output, reference
from opharness.declare import Op
from opharness.dtypes import DTYPES, FLOATS, Array, dtype_name
from opharness.errors import InvalidCall
from opharness.slots import each, leaves, refill

ABOUT_VALUES = ("values", "special", "special in", "upstream", "indices")
"""How the names of the choices end that change only values."""
UPSTREAM = ("normal", "normal", "positive", "ones", "mixed", "sparse", "ints", "one_hot")
"""Upstream gradients: from a loss such as `sum`, from a one-hot loss, or scaled."""
UPSTREAM_MIX = ("normal", "normal", "positive", "zeros", "small", "large", "level", "spike")
"""None is negative all along a lane. A sum over lanes would rise and fall, unseen by its noise."""


def generate(
    op: Op,
    dtype: str,
    level: str = "default",
    seed: int = 0,
    pinned: Mapping[str, Any] | None = None,
    shapes: int | None = None,
    refills: int = 0,
) -> Iterator[Case]:
    """The cases of an op and dtype, small ones first; with `shapes`, only about so many sizes.
    Each call comes again with `refills` other sets of values, which need no new compilation.

    Cases that differ only in layout follow each other and share their `inputs`.
    """
    rng = random.Random(f"{op.name} {dtype} {level} {seed}")
    pairs = Pairs(rng)
    seen: dict[str, list[Any]] = {name: [] for name in op.attrs if name not in (pinned or {})}
    refusal, made = None, 0
    strategy = replace(op.cases, effort=op.cases.effort * (op.cases.backward if op.forward else 1))
    sizes = thinned(plan(rng, strategy, for_dtype(level_named(level), dtype)), shapes)
    for number, (extents, long) in enumerate(sizes):
        context = facts(extents)
        recipe = Recipe(extents, rng.getrandbits(63), pinned or {}, long=long)
        draw = Draw(dtype, op.forward is not None, recipe, partial(pairs.choose, context=context))
        try:
            case = _drawn(op, draw, f"{seed}-{number}")
            if op.own:
                case = _with_finite_answer(case)
        except InvalidCall as error:  # pinned attributes, or a user's op, need not fit every shape
            refusal = error
            continue
        made += 1
        variants = list(variants_of(case, draw, rng, seen))
        yield from _with_finite_answers(case, variants) if op.own else variants
        # Reversed indices name the same rows, so a workspace that is kept needs new ones.
        indexed = variants[0].then == {} and "index" in op.inputs
        yield from _refilled(case, refills or indexed, rng, partial(pairs.choose, context=context))
    if refusal and not made:
        raise refusal


def _refilled(
    case: Case, count: int, rng: random.Random, choose: Callable[[str, int], int]
) -> Iterator[Case]:
    assert case.recipe is not None
    picks = {k: n for k, n in case.recipe.picks.items() if not k.endswith(ABOUT_VALUES)}
    large = sum(array.size for array in case.arrays.values()) > 30_000
    for i in range(-(-count // 3) if large else count):
        recipe = replace(case.recipe, seed=rng.getrandbits(63), picks=picks)
        draw = Draw(case.dtype, case.op.forward is not None, recipe, choose)
        with suppress(InvalidCall):
            again = replace(_drawn(case.op, draw, f"{case.key}r{i}"), repeat=False, variant=True)
            yield _with_finite_answer(again) if case.op.own else again


def _has_finite_answer(case: Case) -> bool:
    outputs = leaves(reference(case.op, case.inputs, case.attrs))
    return all(np.isfinite(y).all() for y in outputs.values())


def _with_finite_answer(case: Case) -> Case:
    """A user's function may overflow, or leave its domain, by accident: try tamer values then."""
    assert case.recipe is not None
    for family in (None, "normal", "positive"):
        if family:
            picks = {**case.recipe.picks, "values": case.op.cases.families.index(family)}
            case = redraw(case, replace(case.recipe, picks=picks))
            assert case.recipe is not None
        if _has_finite_answer(case):
            return case
    raise InvalidCall(f"{case.op.name} gives NaN or infinity; declare its inputs' `domains`")


def _with_finite_answers(base: Case, variants: list[Case]) -> Iterator[Case]:
    """A broadcast operand, or another attribute, may meet a point where a user's op has none."""
    for case in variants:
        if case.then and not _has_finite_answer(case.sequel() or case):
            case = replace(case, then=None)
        if case.inputs is base.inputs or _has_finite_answer(case):
            yield case


def redraw(case: Case, recipe: Recipe) -> Case:
    """The case of a changed recipe, in the layouts of the old one."""
    draw = Draw(case.dtype, case.op.forward is not None, recipe, lambda name, count: 0)
    new = _drawn(case.op, draw, case.key)
    layouts = {label: layout for label, layout in case.layouts.items() if label in new.arrays}
    return replace(
        case,
        inputs=new.inputs,
        attrs=new.attrs,
        values=new.values,
        recipe=new.recipe,
        layouts=layouts,
    )


def _drawn(op: Op, draw: Draw, key: str) -> Case:
    forward, strategy = op.forward or op, op.cases
    try:
        specs = dict(zip(forward.inputs, strategy.build(draw, **draw.recipe.extents), strict=True))
        attrs = forward.full_attrs(draw.attrs)
    except (TypeError, ValueError, IndexError, ZeroDivisionError) as error:
        if not draw.recipe.pinned:
            raise
        raise InvalidCall(
            f"{op.name} has no case with {dict(draw.recipe.pinned)}: {error}"
        ) from None
    source = Source(np.random.default_rng(draw.recipe.seed), DTYPES[draw.dtype], draw.gradient)
    arrays, values = _values(leaves(specs), op, draw, source)
    inputs = refill(specs, arrays)
    if strategy.mend:
        with np.errstate(all="ignore"):
            mended = leaves(dict(zip(inputs, strategy.mend(draw, *inputs.values()), strict=True)))
        inputs = refill(
            specs, {k: np.asarray(x).astype(arrays[k].dtype) for k, x in mended.items()}
        )
    if op.forward:
        inputs = {"out_grad": _upstream(forward, specs, inputs, attrs, draw, source), **inputs}
    elif draw.recipe.pinned:
        first_output(op, inputs, attrs)
    recipe = replace(draw.recipe, picks=draw.picks)
    return Case(op, draw.dtype, inputs, attrs, values=values, key=key, recipe=recipe)


def _specials(draw: Draw, fair: tuple[str, ...], *, apart: bool) -> tuple[str, ...]:
    """No special value, one of them, or all of them.

    Among many elements that stay `apart`, they hide nothing, and so come more often.
    """
    every = tuple(dict.fromkeys(fair))
    repeats = len(every) if len(every) > 1 else 0
    none: list[tuple[str, ...]] = [()] * (repeats + 2)
    return draw.pick("special", [*none, *zip(fair), *[every] * (repeats + 3 * apart)])


def _values(
    tensors: dict[str, Tensor], op: Op, draw: Draw, source: Source
) -> tuple[dict[str, Array], str]:
    strategy = op.cases
    families = [f for f in strategy.families if not (draw.gradient and f in FORWARD_ONLY)]
    main = [label for label, t in tensors.items() if not t.families and not t.make]
    # A mix tries every family at once, so that few draws of a large shape suffice.
    lanes = max((tensors[label].lanes for label in main), default=1)
    scarce = lanes > 8 or (lanes > 1 and strategy.work(draw.recipe.extents) > 4096)
    family = draw.pick(
        "values", [*families, *["mixed"] * (len(families) * (4 if scarce else 1) // 2)]
    )
    if draw.recipe.long and "spike" in families and lanes < 16:
        family = "far_end" if draw.recipe.seed % 3 or lanes == 1 else family
    fair = strategy.grad_specials if draw.gradient else strategy.specials
    filled = [label for label in main if 0 not in tensors[label].shape]
    plants = filled and draw.dtype in FLOATS and family != "far_end"
    apart = op.elementwise and not draw.gradient and lanes > 256
    specials = _specials(draw, fair, apart=apart) if fair and plants else ()
    holders = [*filled, *["all"] * (1 + 2 * apart)] if filled[1:] else filled
    holder = draw.pick("special in", holders) if specials else None
    holding = [label for label in filled if holder in (label, "all")]
    if specials and max(tensors[label].lanes for label in holding) < len(specials):
        specials = (specials[draw.recipe.seed % len(specials)],)  # each needs a lane
    arrays = {}
    for label, tensor in tensors.items():
        own = [draw.pick(f"{label} values", tensor.families)] if tensor.families else [family]
        planted = specials if label in holding else ()
        if "nan" in planted and not (op.own or draw.gradient):
            tensor = replace(tensor, domain=None)  # outside its domain an op gives NaN too
        arrays[label] = fill(tensor, families if own == ["mixed"] else own, planted, source)
    return arrays, "+".join([family, *specials])


def _upstream(
    op: Op,
    specs: dict[str, Any],
    inputs: dict[str, Any],
    attrs: dict[str, Any],
    draw: Draw,
    source: Source,
) -> Any:
    # Under loss scaling, a gradient that is spread over a long axis is still a normal float16.
    scaled = draw.recipe.long and draw.dtype == "float16"
    family = "scaled" if scaled else draw.pick("upstream", UPSTREAM)

    declared = op.float_dtypes and op.named(op.float_dtypes(*inputs.values(), **attrs))
    dtype = dtype_name(declared[op.outputs[0]]) if declared else None

    def gradient(out: Array) -> Array:
        first, axes = specs[op.inputs[0]], (out.ndim - 1,) if out.ndim > 1 else ()
        if family == "one_hot" and op.keeps_shape and first.shape == out.shape and first.axes:
            axes = first.axes
        tensor = Tensor(out.shape, axes, dtype=dtype)
        return fill(tensor, UPSTREAM_MIX if family == "mixed" else [family], (), source)

    if op.keeps_shape and not draw.recipe.pinned:
        return gradient(inputs[op.inputs[0]])
    return each(gradient, first_output(op, inputs, attrs))
