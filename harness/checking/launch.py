"""Calling a kernel: its arguments on the place, its outputs back on the host, and the guards."""

import inspect
import sys
import traceback
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np

from opharness.case import Case
from opharness.checking.staging import Staged, poisoned, same_bits, upload
from opharness.declare import Op
from opharness.dtypes import Array
from opharness.errors import ProcessDied, Unsupported, one_line
from opharness.layouts import Layout
from opharness.place import Place
from opharness.results import KINDS
from opharness.slots import leaves, refill


@dataclass(eq=False)
class Wrong(Exception):
    """A kernel failed a case."""

    kind: str
    message: str
    notes: list[str] = field(default_factory=list)
    """What is known so far about when it happens."""
    detail: Any = None
    """For wrong values, a `Mismatch`."""
    label: str = ""
    """The output that it is about, if it is about one."""
    others: list["Wrong"] = field(default_factory=list)
    """The failures of the same call's other outputs."""

    @property
    def public_kind(self) -> str:
        """One of `KINDS`. The `kind` of an exception is the name of its class."""
        return self.kind if self.kind in KINDS else _PUBLIC_KINDS.get(self.kind, "exception")

    @property
    def output(self) -> str:
        return self.label.partition(".")[0]


_PUBLIC_KINDS = {
    **dict.fromkeys(("rms", "bias", "distribution", "seed"), "values"),
    "outputs": "shape",
    "alias": "guard",
    "hang": "crash",
}


@dataclass(frozen=True)
class Kernel:
    op: Op
    function: Callable[..., Any]
    place: Place

    @cached_property
    def keywords(self) -> frozenset[str]:
        """Which of the optional keywords it names."""
        try:
            names = inspect.signature(self.function).parameters.keys()
        except ValueError:  # a builtin without a signature
            return frozenset()
        return frozenset(names & {"out", "outputs", "no_grad_set", "place"} - self.op.attrs.keys())


class blamed:
    """Within it, an exception from the place or its kernel is a failure of the case."""

    def __init__(self, what: str) -> None:
        self.what = what

    def __enter__(self) -> None:
        pass

    def __exit__(self, kind: object, error: BaseException | None, trace: Any) -> None:
        if error is None or isinstance(error, (Unsupported, Wrong)):
            return
        if isinstance(error, ProcessDied):
            raise Wrong("crash", str(error)) from None
        pytest = sys.modules.get("pytest")
        if pytest and isinstance(error, (pytest.skip.Exception, pytest.xfail.Exception)):
            raise Unsupported(f"{self.what} skipped the case: {error}") from None
        if isinstance(error, (Exception, SystemExit)):
            frame = traceback.extract_tb(trace)[-1]
            origin = f"{Path(frame.filename).name}:{frame.lineno} in {frame.name}"
            message = f"{self.what} raised {one_line(error)} ({origin})"
            raise Wrong(type(error).__name__, message) from None


class Launcher:
    """One case's inputs on the place, for one or more calls."""

    def __init__(self, kernel: Kernel, case: Case) -> None:
        self.kernel, self.place, self.case = kernel, kernel.place, case
        self.inputs: dict[str, Staged] = {}
        with blamed("staging the inputs"):
            for label, array in case.arrays.items():
                self.inputs[label] = self._staged(array, case.layouts.get(label, "contiguous"))
        self.tensors: dict[str, Any] = {}
        """The last call's outputs, on the place."""

    def _staged(self, array: Array, layout: Layout) -> Staged:
        if layout == "shared":
            for label, earlier in self.inputs.items():
                if same_bits(array, self.case.arrays[label]):
                    return earlier
        return Staged(self.place, array, layout, self.case.poison)

    def rewrite(self, case: Case) -> None:
        """Switch to a case of the same shapes and layouts."""
        if case.inputs is not self.case.inputs:
            with blamed("staging the inputs"):
                for label, array in case.arrays.items():
                    self.inputs[label].rewrite(array)
        self.case = case

    def fetch(self, tensors: Mapping[str, Any]) -> dict[str, Array]:
        with blamed("to_host"):
            return {
                label: np.array(
                    t if isinstance(t, (int, float)) else self.place.to_host(t), order="C"
                )
                for label, t in tensors.items()
            }

    def call(
        self, wanted: Mapping[str, Any], forward: Mapping[str, Any], *, in_place: bool = False
    ) -> dict[str, Array]:
        """Run the kernel and return its outputs, by label.

        `wanted` has the `Target` of each output, and `forward` the outputs for a backward kernel.
        """
        kernel, case, place = self.kernel, self.case, self.place
        targets, attrs = leaves(wanted), dict(case.attrs)
        with blamed("staging the outputs"):
            saved = {k: Staged(place, x, poison=case.poison) for k, x in leaves(forward).items()}
            buffers = self._buffers(targets, in_place)
            for name in case.tensor_attrs:
                value = attrs[name]
                attrs[name] = upload(place, np.asarray(value, None if np.size(value) else np.int64))
            if kernel.keywords:
                offered = {
                    "out": kernel.op.packed(refill(wanted, _tensors(buffers))) if buffers else None,
                    "outputs": tuple(refill(forward, _tensors(saved)).values()),
                    "no_grad_set": frozenset(case.no_grad_set),
                    "place": place,
                }
                attrs.update({name: offered[name] for name in kernel.keywords})
        read_only = {f"input {k}": s for k, s in self.inputs.items() if s not in buffers.values()}
        read_only |= {f"forward output {label}": staged for label, staged in saved.items()}
        try:
            with blamed("the kernel"):
                arguments = refill(case.inputs, _tensors(self.inputs)).values()
                result = kernel.function(*arguments, **attrs)
                place.synchronize()
        except (Unsupported, Wrong) as error:
            self._check_guards_after(error, read_only, buffers)
            raise
        written = _check_guards(read_only, buffers)
        if buffers:
            self.tensors = {}
            return written
        self.tensors = leaves(returned_slots(kernel.op, result))
        outputs = self.fetch(self.tensors)
        for label, tensor in self.tensors.items():
            if type(tensor) in (int, float, bool) and label in targets:  # it has no dtype
                outputs[label] = _as_scalar(tensor, targets[label].dtype)
        return outputs

    def _check_guards_after(
        self, error: Exception, read_only: Mapping[str, Staged], buffers: Mapping[str, Staged]
    ) -> None:
        """A kernel that declines a case, or raises, must leave memory intact too."""
        is_declined = isinstance(error, Unsupported)
        if not is_declined and self.place.broken():
            return
        try:
            with blamed("the kernel"):
                self.place.synchronize()
            _check_guards(read_only, buffers)
        except Wrong as wrong:
            if is_declined or wrong.kind == "guard":
                cause = (
                    error.message if isinstance(error, Wrong) else "the kernel declined the case"
                )
                wrong.notes.append(f"in the same call, {cause}")
                raise

    def _buffers(self, targets: Mapping[str, Any], in_place: bool) -> dict[str, Staged]:
        place, poison = self.place, self.case.poison
        if "out" not in self.kernel.keywords:
            # Most allocators hand out the block that was freed last: leave a dirty one.
            dirt = [
                upload(place, poisoned(t.value.size, t.dtype, poison)) for t in targets.values()
            ]
            dirt.clear()
            return {}
        shared = self.kernel.op.in_place if in_place else {}
        return {
            label: self.inputs[shared[label]]
            if label in shared
            else Staged.blank(place, t.value.shape, t.dtype, poison)
            for label, t in targets.items()
        }


def _as_scalar(value: float, dtype: Any) -> Array:
    same_kind = isinstance(value, float) == (dtype.kind not in "iub")
    return np.asarray(value).astype(dtype) if same_kind else np.asarray(value)


def _tensors(staged: Mapping[str, Staged]) -> dict[str, Any]:
    return {label: item.tensor for label, item in staged.items()}


def _check_guards(
    read_only: Mapping[str, Staged], buffers: Mapping[str, Staged]
) -> dict[str, Array]:
    """The contents of the output buffers, if nothing else has been written."""
    for name, staged in read_only.items():
        _checked(name, staged, writable=False)
    return {k: _checked(f"output {k}", staged, writable=True) for k, staged in buffers.items()}


def _checked(name: str, staged: Staged, *, writable: bool) -> Array:
    with blamed("to_host"):
        values, damage = staged.read(writable=writable)
    if damage:
        raise Wrong("guard", f"{name} {damage}")
    return values


def returned_slots(op: Op, result: Any) -> dict[str, Any]:
    """What a kernel returned, by output name."""
    sequence = isinstance(result, (tuple, list))
    if len(op.outputs) == 1:
        listed = op.outputs[0] in op.lists
        wrapped = (
            sequence and len(result) == 1 and (not listed or isinstance(result[0], (tuple, list)))
        )
        result = result if wrapped else (result,)
    elif not sequence or len(result) != len(op.outputs):
        got = f"{len(result)} values" if sequence else type(result).__name__
        raise Wrong("outputs", f"the kernel returned {got}, not ({', '.join(op.outputs)})")
    slots = {}
    for name, slot in zip(op.outputs, result):
        many = isinstance(slot, (tuple, list))
        if slot is not None and many != (name in op.lists):
            wanted = "a list of tensors" if name in op.lists else "one tensor"
            raise Wrong(
                "outputs",
                f"{name}: the kernel returned a {type(slot).__name__}, not {wanted}",
                label=name,
            )
        slots[name] = list(slot) if many else slot
    return slots
