"""The op `f_grad`, derived from the declaration of `f`."""

from dataclasses import replace
from functools import cache, partial, reduce
from operator import add
from typing import Any

from opharness.declare import Op
from opharness.dtypes import FLOATS
from opharness.slots import each
from opharness.tracing.symbol import stored
from opharness.tracing.tape import apply_rule


@cache
def gradient_of(op: Op) -> Op:
    """`f_grad(out_grad, *inputs, **attrs)`: a tuple of gradients, from f's first output."""

    def backward(out_grad: Any, *inputs: Any, **attrs: Any) -> tuple[Any, ...]:
        def result() -> Any:
            # A backward kernel may read the forward outputs, rounded as they were stored.
            outputs = op(*inputs, **attrs)
            return outputs if op.exact else each(stored, outputs)

        gradients = apply_rule(op, out_grad, inputs, attrs, result)
        # The slope may be stored before it is multiplied by the upstream gradient.
        unary = op.elementwise and len(op.inputs) == 1 and not op.exact
        return each(stored, gradients) if unary else gradients

    def with_dtypes(out_grad: Any, *inputs: Any, **attrs: Any) -> tuple[Any, ...]:
        slots = dict(zip(op.inputs, inputs, strict=True))
        return tuple(each(lambda x: x.dtype, slots[name]) for name in op.wrt)

    outputs = tuple(f"{name}_grad" for name in op.wrt)
    lists = [*op.lists, *(f"{name}_grad" for name in op.lists)]
    return replace(
        op,
        name=f"{op.name}_grad",
        reference=backward,
        decomposition=backward,
        inputs=("out_grad", *op.inputs),
        outputs=outputs,
        lists=tuple(name for name in lists if name in ("out_grad", *op.inputs, *outputs)),
        dtypes=tuple(dtype for dtype in op.dtypes if dtype in FLOATS),
        float_dtypes=with_dtypes,
        exact=False,
        noise=None,
        grad=None,
        wrt=(),
        nearest=op.nearest_grad,
        nearest_grad=None,
        audit=None,
        in_place={},
        invalid=(),
        forward=op,
    )


@cache
def join_outputs(op: Op, names: tuple[str, ...]) -> Op:
    """A user's op with these outputs as one list, so that its gradient flows from all of them."""
    grad_from = op.grad_from
    assert grad_from is not None

    def reference(*inputs: Any, **attrs: Any) -> list[Any]:
        outputs = op.named(op(*inputs, **attrs))
        return [outputs[name] for name in names]

    def grad(upstream: list[Any], *inputs: Any, **attrs: Any) -> Any:
        parts = [
            apply_rule(replace(op, grad=partial(grad_from, name)), g, inputs, attrs, lambda: None)
            for name, g in zip(names, upstream, strict=True)
        ]
        sums = tuple(None if terms[0] is None else reduce(add, terms) for terms in zip(*parts))
        return sums if len(op.wrt) > 1 else sums[0]

    return replace(op, reference=reference, grad=grad, outputs=("out",), lists=("out",))
