"""Saved cases: one `.npz` file of raw bits and a JSON header, with no pickle."""

import hashlib
import io
import json
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from opharness.archive import read_arrays
from opharness.case import Case
from opharness.declare import Op, plain
from opharness.dtypes import DTYPES, dtype_name
from opharness.errors import UsageError, one_line
from opharness.layouts import BY_VALUES, NAMES
from opharness.registry import find_op
from opharness.results import write_atomically
from opharness.tolerance import Layer
from opharness.tracing.vjp import gradient_of

FORMAT = 1
_PLAIN_FIELDS = ("dtype", "values", "key", "tensor_attrs", "no_grad_set", "poison", "repeat")


@dataclass(frozen=True)
class Saved:
    """A case, with the terms of the test in which it failed."""

    case: Case
    place: str
    check: str
    layers: tuple[Layer, ...] = ()
    """The tolerances of the class and the call. Those of the adapter and file are read anew."""
    unchecked: tuple[str, ...] = ()


def save(saved: Saved, folder: Path) -> Path:
    """Write a case under a name that depends only on its contents."""
    case = saved.case
    arrays = {f"input.{k}": x for k, x in case.arrays.items()}
    arrays |= {f"given.{k}": x for k, x in case.given.items()}
    header = {
        "format": FORMAT,
        "op": case.op.name,
        "place": saved.place,
        "check": saved.check,
        "tolerances": [[layer.source, layer.terms] for layer in saved.layers],
        "unchecked": saved.unchecked,
        "inputs": {
            k: len(x) if isinstance(x, list) else x is not None for k, x in case.inputs.items()
        },
        "dtypes": {name: dtype_name(x.dtype) for name, x in arrays.items()},
        **{name: getattr(case, name) for name in (*_PLAIN_FIELDS, "attrs", "layouts", "then")},
    }
    text = json.dumps(header, default=repr)
    bits = {name: np.asarray(x, order="C").view(f"u{x.itemsize}") for name, x in arrays.items()}
    digest = hashlib.sha256(b"".join([text.encode(), *(x.tobytes() for x in bits.values())]))
    content = io.BytesIO()
    np.savez(content, allow_pickle=False, header=np.array(text), **bits)
    path = folder / f"{case.op.name}-{case.dtype}-{digest.hexdigest()[:10]}.npz"
    write_atomically(path, content.getvalue())
    return path


def load(path: Path, op: Op | None = None) -> Saved:
    """Read a saved case. If given, it must be for `op` or for its gradient."""
    archive = read_arrays(path, "a saved case")
    try:
        header = json.loads(archive["header"].item())
        if header["format"] != FORMAT:
            raise UsageError(f"format {header['format']!r} needs a newer opharness")
        arrays = {k: archive[k].view(DTYPES[dtype]) for k, dtype in header["dtypes"].items()}
        if op is not None and op.wrt and f"{op.name}_grad" == header["op"]:
            op = gradient_of(op)
        if op is not None and op.name != header["op"]:
            raise UsageError(f"it is a case of {header['op']}, not of {op.name}")
        op = op or find_op(header["op"])
        inputs = {
            name: (arrays[f"input.{name}"] if count else None)
            if isinstance(count := header["inputs"].get(name, False), bool)
            else [arrays[f"input.{name}.{i}"] for i in range(count)]
            for name in op.inputs
        }
        layouts = {label: plain(layout) for label, layout in header["layouts"].items()}
        if not all(x in NAMES + BY_VALUES or min(x) >= 0 for x in layouts.values()):
            raise UsageError("it has an unknown layout")
        case = Case(
            op,
            inputs=inputs,
            attrs=op.full_attrs(op.plain_attrs(header["attrs"])),
            layouts=layouts,
            given={
                k.removeprefix("given."): x for k, x in arrays.items() if k.startswith("given.")
            },
            then=None if header["then"] is None else op.plain_attrs(header["then"]),
            **{name: plain(header[name]) for name in _PLAIN_FIELDS},
        )
        layers = tuple(Layer.of(source, **terms) for source, terms in header["tolerances"])
        return Saved(case, header["place"], header["check"], layers, tuple(header["unchecked"]))
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise UsageError(
            f"{path}: not a saved case, or a damaged one ({one_line(error)})"
        ) from None
