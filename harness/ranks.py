"""`Ranks`: a place that shares each batch out among processes, which run another place's kernels.

To the engine it is one kernel on the whole batch, so cases, tolerances and reports are as ever.
"""

import inspect
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Self

import numpy as np

from opharness.case import Case
from opharness.checking.expect import Target, rounded_reference
from opharness.checking.launch import Wrong
from opharness.declare import Op
from opharness.dtypes import FORMATS, Array, widen
from opharness.errors import CheckFailed, Unsupported, UsageError
from opharness.layouts import layout_of
from opharness.place import Place, defines
from opharness.places import require_place
from opharness.rank_processes import Processes
from opharness.registry import find_op

SHARDED = ("out_grad", "x", "y", "x_grad")
"""The tensors that are split along the batch. Every rank has the whole of the others."""
SHAPES = 10
"""About how many generated sizes run. The op's single-process test runs them all."""
_INHERITED = ("name", "dtypes", "overrides", "known_failures", "time_limits", "arithmetic",
              "own_arithmetic", "excludes", "versions")  # fmt: skip


def _parsed(shares: str | Sequence[int]) -> tuple[int, ...]:
    words = shares.split("/") if isinstance(shares, str) else [str(share) for share in shares]
    if len(words) < 2 or not all(map(str.isdecimal, words)) or not any(map(int, words)):
        raise UsageError(f"shares are two or more whole numbers, not all 0, as in 1/3: {shares!r}")
    return tuple(map(int, words))


def _strided(buffer: Array, shape: Any, strides: Sequence[int], offset: int) -> Array:
    size = buffer.itemsize
    return np.lib.stride_tricks.as_strided(buffer[offset:], shape, [n * size for n in strides])


class Ranks(Place):
    """Runs `sync_batch_norm` and its gradient in one process for each share of the batch.

    The processes start with the first case. In a `with` block they last from check to check.

    Args:
        on: The place whose kernels run.
        shares: How the batch is divided: `(1, 0, 3)` or `"1/0/3"`.
        timeout: The seconds that a rank may take to reach its next all-reduce, or to finish.
        options: Those of a place that is given by name.
    """

    def __init__(
        self,
        on: Place | str = "cpu",
        shares: str | Sequence[int] = "1/3",
        timeout: float = 20.0,
        **options: str,
    ) -> None:
        if isinstance(on, str):
            on = ":".join([on, *(f"{key}={value}" for key, value in options.items())])
        self.place, self.timeout = require_place(on), timeout
        self.shares = _parsed(shares)
        vars(self).update({name: getattr(self.place, name) for name in _INHERITED})
        self.shapes = min(self.place.shapes or SHAPES, SHAPES)
        if defines(self.place, "view"):  # the ranks lay their shards out as the batch is here
            vars(self)["view"] = _strided
        self._processes: Processes | None = None
        self._users = 0
        self.divide(shares)

    def divide(self, shares: str | Sequence[int]) -> None:
        """Use other shares from now on, among the same ranks."""
        if len(parsed := _parsed(shares)) != len(self.shares):
            raise UsageError(f"there are {len(self.shares)} ranks, so {shares!r} does not fit")
        self.shares, own = parsed, self.place.spec or self.place.label
        self.spec = f"{__name__}:Ranks:shares={'/'.join(map(str, parsed))}:on={own}"

    @property
    def label(self) -> str:
        return self.place.label

    def implementation(self) -> str:
        return f"{len(self.shares)} ranks"

    def to_device(self, array: Array) -> Array:
        return array

    def to_host(self, tensor: Array) -> Array:
        return tensor

    def broken(self) -> bool:
        """A failure has ended the processes. Shrinking would start them, and wait, many times."""
        return self._processes is None or not self._processes.ranks

    def setup(self) -> None:
        self._users += 1

    def teardown(self) -> None:
        self._users -= 1
        if self._processes and not self._users:
            try:
                self._processes.close()
            except Wrong as wrong:
                raise CheckFailed(f"in the tear-down of {self.label}, {wrong.message}") from None

    def __enter__(self) -> Self:
        self.setup()
        return self

    def __exit__(self, *_: object) -> None:
        self.teardown()

    def find_kernel(self, op: str, dtype: str) -> Callable[..., Any] | None:
        kernel = self.place.find_kernel(op, dtype)
        if kernel is None or op.removesuffix("_grad") != "sync_batch_norm":
            return None
        joins = "all_reduce" in inspect.signature(kernel).parameters

        def shared(*inputs: Array, **attrs: Any) -> tuple[Array, ...]:
            if not joins:
                raise Unsupported("the kernel has no all_reduce parameter")
            declared = find_op(op)
            return self._run(declared, dtype, dict(zip(declared.inputs, inputs)), attrs)

        return shared

    def _run(
        self, op: Op, dtype: str, inputs: dict[str, Array], attrs: Mapping[str, Any]
    ) -> tuple[Array, ...]:
        whole, forward = rounded_reference(op, inputs, attrs), {}
        if op.forward:
            given = {name: inputs[name] for name in op.forward.inputs}
            forward = rounded_reference(op.forward, given, attrs)
        ends = itertools.accumulate(self.shares, initial=0)
        bounds = [len(inputs["x"]) * end // sum(self.shares) for end in ends]
        requests = []
        for rank, rows in enumerate(itertools.starmap(slice, itertools.pairwise(bounds))):
            own = _shard(inputs, rows)
            layouts = {name: layout for name, x in own.items() if (layout := layout_of(x))}
            case = Case(op, dtype, own, attrs, layouts, poison=rank % 2)
            # Only shapes and dtypes: the answers stay here.
            blank = {k: Target(np.zeros_like(x), x.dtype) for k, x in _shard(whole, rows).items()}
            requests.append((case, blank, _shard(forward, rows)))
        try:
            if self._processes is None or self.broken():
                self._processes = Processes(self.place, len(self.shares))
            answers = self._processes.ask(requests, self.timeout)
            for rank, (answer, (_, blank, _)) in enumerate(zip(answers, requests)):
                _check_forms(rank, answer, blank)
        except Wrong as wrong:
            wrong.notes.append(f"the shards have {', '.join(map(str, np.diff(bounds)))} rows")
            raise
        return tuple(
            _joined(op, name, [answer[name] for answer in answers], x) for name, x in whole.items()
        )


def _shard(tensors: Mapping[str, Array], rows: slice) -> dict[str, Array]:
    return {name: x[rows] if name in SHARDED else x for name, x in tensors.items()}


def _check_forms(rank: int, answer: Mapping[str, Array], wanted: Mapping[str, Target]) -> None:
    for name, target in wanted.items():
        found = f"{answer[name].dtype} {answer[name].shape}" if name in answer else "missing"
        if found != (right := f"{target.dtype} {target.value.shape}"):
            raise Wrong("outputs", f"rank {rank}: {name} is {found}, not {right}")


def _joined(op: Op, name: str, parts: list[Array], reference: Array) -> Array:
    """One output of the whole batch, from that of each rank."""
    if name in SHARDED:
        return np.concatenate(parts)
    stack, right = widen(np.stack(parts)), widen(reference)
    if op.forward:
        # Each rank has rounded its share of a parameter's gradient, and the shares may cancel.
        limits, total = FORMATS[reference.dtype], stack.sum(0)
        slack = (np.abs(stack) * limits.roundoff + limits.subnormal / 2).sum(0)
        nearest = np.clip(right, total - slack, total + slack)
        return np.where(np.isfinite(nearest), nearest, total).astype(reference.dtype)
    # Every rank must have the right statistics, so the worst stands for all. NaN counts as largest.
    same = (stack == right) | (np.isnan(stack) & np.isnan(right))
    worst = np.where(same, 0, np.abs(stack - right)).argmax(0)
    return np.take_along_axis(stack, worst[None], 0)[0].astype(reference.dtype)
