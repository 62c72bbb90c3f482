"""Write `docs/ops.md` from the catalogue: `python docs/make_ops.py`."""

import inspect
from pathlib import Path

from opharness.declare import REQUIRED, Op
from opharness.ops import PRIMITIVES, catalogue
from opharness.reports.support import short

HEAD = """\
# The ops

Generated from the catalogue by `docs/make_ops.py`.

Semantics are NumPy's unless a note says otherwise: broadcasting, negative axes, 0-d and empty
arrays, NaN propagation. Tensor inputs stand before `*` and attributes after it; `?` marks an input
that may be None, and `[]` a list of tensors. Float outputs keep the input's dtype, indices are
int64, and a single output is named `out`. A kernel gets a window's attributes spelled out: one
value for each axis, and `paddings` as (before, after) pairs.

An op `f` with gradients has an op `f_grad(out_grad, <f's inputs>, *, <f's attributes>)`, which
returns a tuple with one gradient for each input that the table lists. At a kink or a tie any valid
subgradient is right.

A **composite** op decomposes, forward and backward, into these primitives: {primitives}.

| Op | Dtypes | Gradients | Notes |
|---|---|---|---|
"""


def signature(op: Op) -> str:
    def slot(name: str) -> str:
        return name + "?" * (name in op.optional) + "[]" * (name in op.lists)

    def attr(name: str) -> str:
        default = op.attrs[name]
        return name if default is REQUIRED else f"{name}={default!r}"

    parameters = [*map(slot, op.inputs), *["*"] * bool(op.attrs), *map(attr, op.attrs)]
    outputs = ", ".join(map(slot, op.outputs))
    return f"{op.name}({', '.join(parameters)})" + f" -> {outputs}" * (outputs != "out")


def notes(op: Op) -> str:
    parts = [" ".join((inspect.getdoc(op.reference) or "").split())]
    parts += ["Composite."] * bool(op.decomposition) + ["Compared exactly."] * op.exact
    if op.tensor_attrs:
        parts.append(f"May be tensors: {', '.join(op.tensor_attrs)}.")
    return " ".join(filter(None, parts))


def page() -> str:
    rows = (
        (f"`{signature(op)}`", " ".join(map(short, op.dtypes)), ", ".join(op.wrt), notes(op))
        for op in catalogue().values()
    )
    head = HEAD.format(primitives=", ".join(f"`{name}`" for name in PRIMITIVES))
    return head + "".join(f"| {' | '.join(row)} |\n" for row in rows)


if __name__ == "__main__":
    Path(__file__).with_name("ops.md").write_text(page(), encoding="utf-8")
