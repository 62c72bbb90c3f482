"""The kernels behind the checks `fw_comp`, `rev_comp` and `compiled`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from opharness.case import main_dtype
from opharness.declare import Op
from opharness.errors import InvalidCall, Unsupported
from opharness.place import Arithmetic, Place
from opharness.programs.execute import filled, one_call, run_node
from opharness.rules import KnownFailure
from opharness.slots import each, leaves

SHAPES = {"quick": 3, "default": 16, "deep": 40}
"""The sizes that these checks get. The primitives have met all the others in their own."""


def composite_kernel(
    op: Op, place: Place, known: tuple[KnownFailure, ...], *, compiled: bool
) -> Callable[..., Any]:
    """A kernel that runs the op's primitives on the place: one by one, or through its compiler."""

    def kernel(*tensors: Any, **attrs: Any) -> Any:
        inputs = dict(zip(op.inputs, each(lambda x: np.asarray(place.to_host(x)), tensors)))
        try:
            program, slots = one_call(op, inputs, attrs, lambda op: True)
        except InvalidCall as error:  # a user's op that cannot be traced
            raise Unsupported(str(error)) from None
        if compiled:
            arrays = list(place.compile(program)(leaves(inputs)))
        else:
            for node in program.needed(program.outputs):
                dtype = main_dtype(node.op, node.inputs, node.attrs)
                if not place.find_kernel(node.op.name, dtype):
                    raise Unsupported(f"no {dtype} kernel for the primitive {node.op.name}")
            arrays = program.evaluate(leaves(inputs), partial(run_node, place, known=known))
        tensors_out = [place.to_device(np.array(y, order="C")) for y in arrays]
        return op.packed(filled(slots, tensors_out))

    return kernel


def composite_arithmetic(place: Place, dtype: str) -> Arithmetic:
    """That of the primitives, which are at least float32: the matmul's, and the final cast's."""
    products = place.own_arithmetic("matmul", dtype if dtype == "float64" else "float32")
    flushes = products.flush_to_zero or place.arithmetic("cast", dtype).flush_to_zero
    return replace(products, flush_to_zero=flushes)
