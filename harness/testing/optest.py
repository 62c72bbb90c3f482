"""`OpTest`: the base class of op tests."""

from __future__ import annotations

import unittest
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import TYPE_CHECKING, Any

import numpy as np
import pytest

from opharness.case import Case
from opharness.declare import Op
from opharness.dtypes import DType, dtype_name
from opharness.errors import UsageError
from opharness.place import Place
from opharness.registry import find_op
from opharness.testing import given, settings
from opharness.testing.discovery import register_class
from opharness.tracing.vjp import gradient_of

if TYPE_CHECKING:
    from opharness.testing.running import RunningTest
    from opharness.testing.targets import Target


class OpTest:
    """Each test runs as one pytest item for each place and dtype.

    Set `inputs` to check that one case; leave it unset to check the op's generated cases. A class
    with no tests of its own checks the output and the gradient.
    """

    op_type: str | Op
    dtypes: Sequence[Any] | None = None
    """By default all of the op's, or float32 in a class with a `setUp` or tests of its own."""
    inputs: Mapping[str, Any] | None = None
    attrs: Mapping[str, Any] = MappingProxyType({})
    """With generated cases, the attributes that they all get."""
    outputs: Mapping[str, Any] | None = None
    """If given, the place is held to these and not to the reference."""

    check_prim: bool = False
    """Also check the decomposition and the composite backward, on the place's primitives."""
    check_compiled: bool | str = False
    """Also check both through the place's compiler: always, or at the level that is named."""

    place: Place
    dtype: DType
    level: str
    rng: np.random.Generator
    """Depends only on `--op-seed` and on the names of the class and the test."""
    _running: RunningTest

    def __init_subclass__(cls) -> None:
        if issubclass(cls, unittest.TestCase):
            raise UsageError(f"{cls.__name__}: an OpTest is no unittest.TestCase; drop that base")
        if "__init__" in vars(cls):
            raise UsageError(f"{cls.__name__}: pytest collects no class with __init__; use setUp")
        register_class(cls)

    def __getattr__(self, name: str) -> Any:
        """unittest's assertions, for tests that were written on it."""
        if name.startswith("assert") or name in ("fail", "skipTest"):
            return getattr(unittest.TestCase(), name)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    @classmethod
    def setup_class(cls) -> None:
        if getattr(cls, "__unittest_skip__", False):
            pytest.skip(getattr(cls, "__unittest_skip_why__", ""))
        cls.setUpClass()

    @classmethod
    def teardown_class(cls) -> None:
        cls.tearDownClass()

    @classmethod
    def setUpClass(cls) -> None:
        """Called before the class's first test."""

    @classmethod
    def tearDownClass(cls) -> None:
        """Called after the class's last test."""

    def setUp(self) -> None:
        """Called before each test, with `place`, `dtype` and `rng` set."""

    def tearDown(self) -> None:
        """Called after each test whose `setUp` returned."""

    @pytest.fixture(autouse=True)
    def _needs_the_plugin(self, op_target: Target) -> None:
        """The plugin parametrises `op_target`."""

    def test_output(self) -> None:
        self._running.only = "output"
        self.check_output()

    def test_grad(self) -> None:
        self._running.only = "grad"
        if not self._op.wrt:  # its op_type was set too late to leave this test out
            pytest.skip(f"{self._op.name} has no gradient")
        self.check_grad()

    def test_fw_comp(self) -> None:
        self._running.only = "fw_comp"
        self.check_output()

    def test_rev_comp(self) -> None:
        self._running.only = "rev_comp"
        self.check_grad()

    def test_compiled(self) -> None:
        self._running.only = "compiled"
        self.check_output()
        if self._op.wrt:
            self.check_grad()

    def test_invalid(self) -> None:
        settings.refuse_misspellings(self, {})
        self._running.check_invalid(self._op, self.dtype)

    def check_output(self, *, no_check_set: Iterable[str] | None = None, **options: Any) -> None:
        """Compare the forward kernel's outputs with the reference's, or with `self.outputs`.

        Args:
            no_check_set: Outputs that are not compared.
            options: `check_prim`, `check_compiled`; `atol`, `rtol` and `ntol`, for all checks
                or for one, as in `fw_comp_atol`.
        """
        self.check_output_with_place(self.place, no_check_set=no_check_set, **options)

    def check_output_with_place(
        self,
        place: Place | str,
        *,
        no_check_set: Iterable[str] | None = None,
        **options: Any,
    ) -> None:
        op = self._op
        settings.refuse_misspellings(self, options)
        unchecked = {given.output_name(op, name) for name in given.names_in(no_check_set)}
        if len(unchecked) == len(op.outputs):
            raise UsageError("no_check_set leaves no output to check")
        case = self._own_case()
        if self.outputs is not None:
            if case is None:
                raise UsageError("self.outputs is set, but self.inputs is not")
            case = given.with_outputs(case, self.outputs, unchecked)
        self._check(place, op, case, unchecked, options)

    def check_grad(
        self, inputs_to_check: Any = None, output_names: Any = None, **options: Any
    ) -> None:
        """Compare the backward kernel with the float64 gradient, under a random upstream gradient.

        Args:
            inputs_to_check: By default, every differentiable input.
            output_names: The op's first output, from which all gradients flow.
            options: `no_grad_set`, `user_defined_grads`, `user_defined_grad_outputs`, those of
                `check_output`, and `max_relative_error`, which is another name of `rtol`.
        """
        self.check_grad_with_place(self.place, inputs_to_check, output_names, **options)

    def check_grad_with_place(
        self,
        place: Place | str,
        inputs_to_check: Any = None,
        output_names: Any = None,
        *,
        no_grad_set: Iterable[str] | None = None,
        user_defined_grads: Any = None,
        user_defined_grad_outputs: Any = None,
        **options: Any,
    ) -> None:
        op = self._op
        self._running.last = "grad"
        if not op.wrt:
            raise UsageError(f"{op.name} has no gradient")
        settings.refuse_misspellings(self, options)
        for name in given.slot_names(output_names, self.outputs):
            if given.output_name(op, name) != op.outputs[0]:
                raise UsageError(
                    f"the gradients of {op.name} flow from {op.outputs[0]!r} alone, not {name!r}"
                )
        case = self._own_case()
        names = None if inputs_to_check is None else given.slot_names(inputs_to_check, self.inputs)
        no_grad = given.slot_names(no_grad_set, self.inputs)
        checked, stopped = given.gradients_wanted(op, case, names, no_grad)
        if user_defined_grads is not None and user_defined_grad_outputs is None:
            raise UsageError("user_defined_grads needs the upstream user_defined_grad_outputs")
        if case is not None:
            rng = self._running.rng("upstream")
            case = given.gradient_case(case, rng, user_defined_grad_outputs)
            case = replace(case, no_grad_set=stopped)
            if user_defined_grads is not None:
                case = given.with_gradients(case, checked, user_defined_grads)
        elif user_defined_grad_outputs is not None:
            raise UsageError("user_defined_grad_outputs needs self.inputs")
        unchecked = [f"{name}_grad" for name in op.wrt if name not in checked]
        self._check(place, gradient_of(op), case, unchecked, options)

    @property
    def _op(self) -> Op:
        if not hasattr(self, "op_type"):
            raise UsageError(f"{type(self).__name__} has no op_type")
        op = find_op(self.op_type)
        if op.forward:
            raise UsageError(f"op_type names the forward op: {op.forward.name!r}")
        return op

    def _attrs(self) -> dict[str, Any]:
        op, attrs = self._op, self.attrs or {}
        for name in attrs.keys() - op.attrs.keys():
            settings.refuse_paddle_habit(name)
        return op.plain_attrs(attrs)

    def _own_case(self) -> Case | None:
        if self.inputs is None:
            return None
        case = given.forward_case(self._op, self.inputs, self._attrs(), self._running.name)
        self._require_item_dtype(case.dtype)
        return case

    def _require_item_dtype(self, dtype: str) -> None:
        """A class that declares its dtypes must check the one that its item is named after."""
        cls, expected = type(self), self._running.target.dtype
        is_declared = cls.dtypes is not None or getattr(cls, "dtype", None) is not None
        if is_declared and dtype != expected:
            raise UsageError(
                f"the inputs are {dtype} in the {expected} run; use .astype(self.dtype)"
            )

    def _check(
        self,
        place: Place | str,
        op: Op,
        case: Case | None,
        unchecked: Iterable[str],
        options: Mapping[str, Any],
    ) -> None:
        running = self._running
        checks = ["grad" if op.forward else "output"]
        if options.get("check_prim", self.check_prim) and op.decomposition:
            checks.append("rev_comp" if op.forward else "fw_comp")
        if settings.is_on(options.get("check_compiled", self.check_compiled), self.level):
            checks.append("compiled")
        own = {name: getattr(self, name, None) for name in settings.NAMES}
        sources = {f"the class {type(self).__name__}": own, "the call": options}
        layers = {
            check: tuple(settings.layer(*source, check, op) for source in sources.items())
            for check in checks
            if running.only in ("", check)
        }
        dtype = case.dtype if case else dtype_name(self.dtype)
        if case is None:
            self._require_item_dtype(dtype)
        running.check(place, op, dtype, case or self._attrs(), layers, tuple(sorted(unchecked)))
