"""A test's own inputs, attributes and outputs, as a `Case`. The vocabulary is Paddle's."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from opharness.case import Case, main_dtype
from opharness.cases.values import normals
from opharness.checking.expect import output_dtypes, reference
from opharness.declare import Op
from opharness.dtypes import DTYPES, FLOATS, Array, dtype_name, is_float
from opharness.errors import CheckFailed, UsageError
from opharness.layouts import layout_of
from opharness.slots import leaves, match_name
from opharness.tracing.vjp import gradient_of


def names_in(given: Any) -> list[Any]:
    """One name, or a collection of them."""
    return [given] if isinstance(given, str) else list(given or ())


def _array(label: str, value: Any) -> Array:
    array = np.asarray(value)
    if array.dtype == np.uint16:
        raise UsageError(f"{label} is uint16; for bfloat16 write .astype(ml_dtypes.bfloat16)")
    if array.dtype not in DTYPES.values():
        raise UsageError(f"{label} has dtype {array.dtype}; valid: {', '.join(DTYPES)}")
    return array


def _is_named(item: Any) -> bool:
    return isinstance(item, tuple) and len(item) == 2 and isinstance(item[0], str)


def _slot_name(kind: str, given: Any, names: Iterable[str]) -> str:
    """Paddle calls the list `xs` X."""
    return match_name(kind, "xs" if given in ("X", "x") and "xs" in names else given, names)


def output_name(op: Op, given: Any) -> str:
    return match_name(f"{op.name} output", given, op.outputs)


def _slots(op: Op, kind: str, names: Iterable[str], given: Any) -> dict[str, Any]:
    if not isinstance(given, Mapping):
        raise UsageError(f"self.{kind}s must be a dict of arrays by name")
    slots: dict[str, Any] = {}
    for key, value in given.items():
        name = _slot_name(f"{op.name} {kind}", key, names)
        if name in slots:
            raise UsageError(f"the {kind} {name!r} is given twice")
        if name in op.lists and not isinstance(value, (list, tuple)):
            raise UsageError(f"{key} must be a list of arrays, or of (name, array) pairs")
        if name in op.lists:
            slots[name] = [_array(key, item[1] if _is_named(item) else item) for item in value]
        else:
            slots[name] = None if value is None else _array(key, value)
    return slots


def _refuse_mixed(inputs: Mapping[str, Any]) -> None:
    """Only float32 parameters may go with a 16-bit input."""
    floats = [dtype_name(x.dtype) for x in leaves(inputs).values() if is_float(x)]
    for name in floats[1:]:
        if name != floats[0] and (name != "float32" or floats[0] == "float64"):
            raise UsageError(f"the inputs mix {floats[0]} and {name}; use .astype(self.dtype)")


def forward_case(op: Op, inputs: Any, attrs: Mapping[str, Any], key: str) -> Case:
    slots = _slots(op, "input", op.inputs, inputs)
    for name in op.inputs:
        if slots.get(name) is None and name not in op.optional:
            raise UsageError(f"{op.name} needs the input {name!r}")
    slots = {name: slots.get(name) for name in op.inputs}
    _refuse_mixed(slots)
    full = op.full_attrs(attrs)
    layouts = {label: layout for label, x in leaves(slots).items() if (layout := layout_of(x))}
    return Case(op, main_dtype(op, slots, full), slots, full, layouts, key=key)


def _held_to(case: Case, outputs: Mapping[str, Array], *, any_float: bool = False) -> Case:
    """The case with given outputs, by label. They must have the shapes and dtypes of the op's."""
    right = leaves(reference(case.op, case.inputs, case.attrs))
    dtypes = output_dtypes(case.op, case.inputs, case.attrs, right)
    for label, given in outputs.items():
        if label not in right:
            raise CheckFailed(f"{label} is given, but {case.op.name} has no such output here")
        if given.shape != right[label].shape:
            raise CheckFailed(
                f"the given {label} has shape {given.shape}, not {right[label].shape}"
            )
        if given.dtype != dtypes[label] and not (any_float and is_float(given)):
            raise CheckFailed(
                f"the given {label} has dtype {given.dtype}, not {dtypes[label]}; cast it"
            )
    return replace(case, given=outputs)


def with_outputs(case: Case, outputs: Any, unchecked: Iterable[str]) -> Case:
    slots = _slots(case.op, "output", case.op.outputs, outputs)
    checked = {name: slot for name, slot in slots.items() if name not in unchecked}
    return _held_to(case, leaves(checked))


def slot_names(names: Any, slots: Any) -> list[Any]:
    """Names of slots, from those or from the names of a list's `(name, array)` pairs."""
    aliases = {
        item[0]: slot
        for slot, value in (slots or {}).items()
        if isinstance(value, (list, tuple))
        for item in value
        if _is_named(item)
    }
    return [aliases.get(name, name) for name in names_in(names)]


def gradients_wanted(
    op: Op, case: Case | None, names: list[Any] | None, no_grad_set: list[Any]
) -> tuple[list[str], tuple[str, ...]]:
    """The inputs whose gradients are checked, by default all that can be, and those stopped."""
    no_grad = [_slot_name(f"{op.name} input", name, op.inputs) for name in no_grad_set]
    wanted = [_slot_name(f"differentiable {op.name} input", name, op.wrt) for name in names or ()]
    # A list of which only some items are stopped is checked whole.
    stopped = tuple(n for n in op.wrt if n in no_grad and not (n in op.lists and n in wanted))
    present = [name for name in op.wrt if case is None or case.inputs[name] is not None]
    possible = [name for name in present if name not in stopped]
    for name in wanted:
        if name not in possible:
            why = "is in no_grad_set" if name in stopped else "is not given"
            raise UsageError(f"the gradient of {name!r} cannot be checked: it {why}")
    checked = possible if names is None else list(dict.fromkeys(wanted))
    if not checked:
        raise UsageError("there is no gradient to check")
    return checked, stopped


def _as_list(arrays: Any) -> list[Array]:
    return [np.asarray(x) for x in (arrays if isinstance(arrays, (list, tuple)) else [arrays])]


def gradient_case(case: Case, rng: np.random.Generator, upstream: Any) -> Case:
    """The backward case, under the given upstream gradient or a random one."""
    op = case.op
    outputs = reference(op, case.inputs, case.attrs)
    first = {op.outputs[0]: outputs[op.outputs[0]]}
    dtypes = output_dtypes(op, case.inputs, case.attrs, leaves(first))
    dtype = next(iter(dtypes.values()))
    if dtype_name(dtype) not in FLOATS:
        raise UsageError(f"{op.name} has no gradient in {dtype}")
    shapes = [x.shape for x in leaves(first).values()]
    if upstream is None:
        upstream = [normals(rng, shape, dtype) for shape in shapes]
    parts = _as_list(upstream)
    if (got := [part.shape for part in parts]) != shapes:
        have, want = (", ".join(map(str, side)) for side in (got, shapes))
        raise UsageError(f"user_defined_grad_outputs has shapes {have}, not {want}")
    parts = [part.astype(dtype, copy=False) for part in parts]
    inputs = {"out_grad": parts if op.outputs[0] in op.lists else parts[0], **case.inputs}
    return replace(case, op=gradient_of(op), inputs=inputs)


def with_gradients(case: Case, checked: list[str], gradients: Any) -> Case:
    """The backward case, held to one given gradient for each tensor of the checked inputs."""
    labels = leaves({f"{name}_grad": case.inputs[name] for name in checked})
    given = _as_list(gradients)
    if len(given) != len(labels):
        raise UsageError(f"user_defined_grads must hold {len(labels)} arrays: {', '.join(labels)}")
    return _held_to(case, dict(zip(labels, given)), any_float=True)
