"""Which dtypes each test of an `OpTest` class runs in, before the run's options narrow them."""

from dataclasses import dataclass
from functools import cached_property

from opharness.cases.sizes import LEVELS
from opharness.declare import Op
from opharness.dtypes import FLOATS, dtype_name
from opharness.kernel_check import dtypes_of
from opharness.place import Place
from opharness.places import Missing
from opharness.registry import find_op
from opharness.testing.optest import OpTest


@dataclass(frozen=True)
class Target:
    """What one item runs on. With an `error`, the item only reports that."""

    place: Place | Missing | None = None
    dtype: str = ""
    op: str = ""
    error: str = ""


@dataclass(frozen=True)
class Plan:
    """What a class says before any of it has run."""

    cls: type[OpTest]

    def built_in(self, test: str) -> bool:
        return hasattr(OpTest, test) and getattr(self.cls, test) is getattr(OpTest, test)

    @cached_property
    def own_tests(self) -> bool:
        names = (name for name in dir(self.cls) if name.startswith("test"))
        return any(callable(getattr(self.cls, n)) and not self.built_in(n) for n in names)

    @property
    def own_case(self) -> bool:
        return self.cls.setUp is not OpTest.setUp or self.cls.inputs is not None

    @property
    def hand_written(self) -> bool:
        return self.own_case or self.own_tests

    @property
    def uses_built_in(self) -> bool:
        """Not if it has tests of its own, or is only a base."""
        named = hasattr(self.cls, "op_type") or self.cls.__name__.startswith("Test")
        return not self.own_tests and (self.own_case or named)

    @cached_property
    def op(self) -> Op | None:
        """None if `setUp` names it."""
        return find_op(self.cls.op_type) if hasattr(self.cls, "op_type") else None

    @cached_property
    def dtypes(self) -> list[str]:
        cls, op = self.cls, self.op
        declared = cls.dtypes if cls.dtypes is not None else getattr(cls, "dtype", None)
        if op is None:
            names = declared if isinstance(declared, (list, tuple)) else [declared or "float32"]
            return [dtype_name(name) for name in names]
        if declared is not None:
            return dtypes_of(op, declared)
        return [op.usual_dtype] if self.hand_written else list(op.dtypes)

    def applicable(self, test: str, dtypes: list[str], level: str) -> list[str]:
        """Those of the dtypes in which a test makes sense."""
        cls, op = self.cls, self.op
        if test == "test_output" or not self.built_in(test):
            return dtypes
        if op is None:
            return dtypes if test == "test_grad" and self.own_case else []
        if test == "test_invalid":
            one = ["float32"] if "float32" in dtypes else dtypes[:1]
            return one if op.invalid and not self.own_case else []
        at_other_level = cls.check_compiled in LEVELS and cls.check_compiled != level
        wanted = {
            "test_grad": op.wrt,
            "test_fw_comp": op.decomposition and cls.check_prim,
            "test_rev_comp": op.decomposition and cls.check_prim and op.wrt,
            "test_compiled": op.decomposition and cls.check_compiled and not at_other_level,
        }
        return [dtype for dtype in dtypes if dtype in FLOATS and wanted[test]]
