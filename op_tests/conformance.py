"""The base class of the suite's tests."""

from opharness import OpTest


class Conformance(OpTest):
    """The op's generated cases: on its kernels, on primitives and, at level deep, compiled."""

    check_prim = True
    check_compiled: bool | str = "deep"
