"""The interface between the harness and a device."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from opharness.dtypes import DTYPES, Array, DType, dtype_name
from opharness.errors import Unsupported, one_line
from opharness.lifetime import fail_on_c_exit

if TYPE_CHECKING:
    from opharness.case import Case
    from opharness.declare import Op
    from opharness.programs.program import Program
    from opharness.rank_processes import Group
    from opharness.rules import KnownFailure, Override, TimeLimit


@dataclass(frozen=True)
class Arithmetic:
    """How a place computes. The noise follows from it, so it needs no hand-set tolerance."""

    accumulator: str | None = None
    """The dtype of intermediate values. The default is float32, or float64 for float64."""
    flush_to_zero: bool = False
    """Subnormal results are stored as zero."""
    operand_bits: int | None = None
    """The significant bits that the factors of a matmul or convolution keep: 11 for TF32."""
    quantised_bits: int | None = None
    """Those factors are scaled, per tensor, to signed integers of this many bits."""


class Linearization(NamedTuple):
    """One call of a function under a place's autograd."""

    auxiliary: Any
    """The second item that the function returned."""
    connected: Sequence[bool]
    """For each differentiated output, whether autograd can reach an input from it."""
    pull_back: Callable[[list[Any]], list[Any]]
    """From a gradient for each of those outputs to one for each input, zeros if none reaches it."""


class Place:
    """A device and its kernels. A subclass needs only `name` and the two transfers.

    Options, as in `xpu:matmul=int16`, are the constructor's keyword parameters. The constructor
    raises `Unavailable` where the place cannot run.
    """

    name: str = ""
    dtypes: Sequence[str] = tuple(DTYPES)
    """The dtypes that the device has."""
    automatic: ClassVar[bool] = True
    """It runs when no place is named."""
    refuses_invalid: bool = False
    """Its kernels raise on invalid calls, which turns on the check `invalid`."""
    takes_tensor_attrs: bool = False
    """Its kernels also take attributes as tensors, where an op declares that they may."""
    workers: int | None = None
    """The most pytest-xdist workers that may use the device at once."""
    shapes: int | None = None
    """For a place that compiles each shape: about how many it gets, for one op and dtype."""
    overrides: Sequence[Override] = ()
    known_failures: Sequence[KnownFailure] = ()
    time_limits: Sequence[TimeLimit] = ()

    spec: str = ""
    """Set by the harness: how `--place` names this place."""
    options: Mapping[str, str] = {}
    """Set by the harness: the options in `spec`."""

    _kernels: ClassVar[dict[tuple[str, str], Callable[..., Any]]] = {}

    def __init_subclass__(cls) -> None:
        cls._kernels = {}

    @classmethod
    def environment(cls, options: Mapping[str, str]) -> Mapping[str, str]:
        """The variables that these options need from the start. The place then gets a process."""
        return {}

    def to_device(self, array: Array) -> Any:
        """The place's own array with the contents of a contiguous NumPy array."""
        raise NotImplementedError(f"{type(self).__name__} does not define to_device")

    def to_host(self, tensor: Any) -> Array:
        """A NumPy array with the contents of one of the place's own."""
        raise NotImplementedError(f"{type(self).__name__} does not define to_host")

    def view(
        self, buffer: Any, shape: tuple[int, ...], strides: tuple[int, ...], offset: int
    ) -> Any:
        """A tensor that shares the memory of a 1-d buffer; strides and offset count elements.

        Without it, memory layouts and guard bands are not exercised.
        """
        raise NotImplementedError

    def empty(self, shape: tuple[int, ...], dtype: DType) -> Any:
        """A contiguous tensor with any contents. Define it together with `write`."""
        raise NotImplementedError

    def write(self, tensor: Any, array: Array) -> None:
        """Copy a NumPy array into a tensor from `empty`, so that a buffer can get new values."""
        raise NotImplementedError

    def read_metadata(self, tensor: Any) -> dict[str, Any]:
        """What a kernel must not change about a tensor that it is given, besides its contents."""
        values = {name: getattr(tensor, name, None) for name in ("shape", "strides", "dtype")}
        return {name: tuple(x) if type(x) is list else x for name, x in values.items()}

    def synchronize(self) -> None:
        """Wait for the work that a kernel has queued."""

    def setup(self) -> None:
        """Called before each test. Set the allocator's mode, streams and such state here."""

    def teardown(self) -> None:
        """Called after each test whose `setup` returned, also when the test failed."""

    def arithmetic(self, op: str, dtype: str) -> Arithmetic:
        """How any kernel for this op (`matmul`, `matmul_grad`, ...) and dtype computes here."""
        return Arithmetic()

    def own_arithmetic(self, op: str, dtype: str) -> Arithmetic:
        """That of the place's own kernel, where it is narrower than a user's kernel may be."""
        return self.arithmetic(op, dtype)

    def excludes(self, case: Case) -> str | None:
        """Why a case is outside the place's input domain, if it is. Such cases are counted."""
        return None

    def versions(self) -> dict[str, str]:
        """The library and driver versions to record with the results."""
        return {}

    def implementation(self) -> str | None:
        """The name of the code path that the last kernel call took, to record with its result."""
        return None

    def broken(self) -> bool:
        """Asked after a failure: whether this process can no longer use the device."""
        return False

    def all_reduce(self, tensor: Any, group: Group) -> Any:
        """The sum of a tensor over the ranks of a group. Without it, ranks sum on the host."""
        raise NotImplementedError

    def compile(self, program: Program) -> Callable[[Mapping[str, Array]], Sequence[Array]]:
        """A program of primitives as a function from its NumPy inputs, by name, to its outputs."""
        raise Unsupported(f"{self.label} has no compiler")

    def adapted(self, op: Op, dtype: str, function: Callable[..., Any]) -> Callable[..., Any]:
        """A user's kernel as the place calls it, with the same signature."""
        return function

    def compile_function(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """A user's forward or backward function, on a place whose options compile its kernels."""
        return function

    def linearize(self, function: Callable[..., Any], inputs: list[Any]) -> Linearization:
        """Call `function(*inputs)` under autograd, with a gradient required for each input.

        The function returns a pair: the list of tensors to differentiate, and an auxiliary value.
        This and `pull_back` raise `MissingBackward` for a function that has no derivative.
        """
        raise NotImplementedError

    def differentiate(self, op: Op, function: Callable[..., Any]) -> Callable[..., Any] | None:
        """For a place without `linearize`: the backward kernel of a user's forward kernel."""
        return None

    @classmethod
    def kernel[F: Callable[..., Any]](
        cls, op: str, dtypes: Iterable[Any] | None = None
    ) -> Callable[[F], F]:
        """Register the decorated function as the kernel of an op, by default in all its dtypes."""
        from opharness.registry import find_op

        declared = find_op(op)
        wanted = [dtypes] if isinstance(dtypes, str) else dtypes
        names = declared.dtypes if wanted is None else [dtype_name(dtype) for dtype in wanted]
        for name in (name for name in names if name not in declared.dtypes):
            raise declared.no_dtype(name)

        def register(function: F) -> F:
            cls._kernels.update({(declared.name, name): function for name in names})
            return function

        return register

    def find_kernel(self, op: str, dtype: str) -> Callable[..., Any] | None:
        """The kernel for an op and dtype, or None if the place does not support them."""
        if dtype in self.dtypes:
            for base in type(self).__mro__:
                if (op, dtype) in vars(base).get("_kernels", ()):
                    kernel: Callable[..., Any] = vars(base)["_kernels"][op, dtype]
                    return kernel
        return None

    @property
    def label(self) -> str:
        """The name in results: `xpu:matmul=int16`."""
        options = (f"{key}={value}" for key, value in sorted(self.options.items()))
        return ":".join([self.name or type(self).__name__.lower(), *options])


def defines(place: Place, method: str) -> bool:
    """Whether a place has its own version of an optional method."""
    return getattr(getattr(place, method), "__func__", None) is not getattr(Place, method)


@contextmanager
def active(place: Place) -> Iterator[None]:
    """Pair a place's set-up with its tear-down."""
    with fail_on_c_exit():
        place.setup()
        try:
            yield
        finally:
            place.teardown()


def versions_of(place: Place) -> dict[str, str]:
    """As text. A query of the driver that fails must not cost the run."""
    try:
        return {str(name): str(version) for name, version in place.versions().items()}
    except Exception as error:
        return {"versions unknown:": one_line(error)}
