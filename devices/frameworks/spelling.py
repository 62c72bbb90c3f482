"""Our attributes, spelled as the frameworks want them."""

from collections.abc import Callable
from typing import Any

from opharness import Unsupported

Shape = tuple[int, ...]
Pairs = tuple[tuple[int, int], ...]

PAD_MODES = {"reflect": "reflect", "edge": "replicate", "wrap": "circular"}
LINEAR_MODES = {1: "linear", 2: "bilinear", 3: "trilinear"}


def needs(condition: Any, what: str) -> None:
    """Decline a call that the framework's op has no way to express."""
    if not condition:
        raise Unsupported(f"the framework's op needs {what}")


def fixed(function: Callable[..., Any], **values: float) -> Callable[..., Any]:
    """The kernel for a framework's op that has these attributes built in."""
    what = " and ".join(f"{name} {value:g}" for name, value in values.items())

    def kernel(*inputs: Any, **attrs: float) -> Any:
        needs(attrs == values, what)
        return function(*inputs)

    return kernel


def axes(axis: int | Shape | None, rank: int) -> list[int]:
    """The axes that an `axis` attribute names, in order and none negative."""
    named = range(rank) if axis is None else [axis] if isinstance(axis, int) else axis
    return sorted(i % rank for i in named)


def new_axes(axis: int | Shape, rank: int) -> list[int]:
    """The axes of the result that `unsqueeze` adds to a tensor of this rank."""
    return axes(axis, rank + (1 if isinstance(axis, int) else len(axis)))


def symmetric(paddings: Pairs) -> list[int]:
    needs(all(before == after for before, after in paddings), "equal padding on both sides")
    return [before for before, _ in paddings]


def pads_once(shape: Shape, paddings: Pairs, mode: str) -> None:
    """NumPy reflects and wraps as often as the padding takes; the frameworks do it once."""
    if mode in ("reflect", "wrap"):
        fits = (max(pair) <= n - (mode == "reflect") for pair, n in zip(paddings, shape))
        needs(all(fits), "padding that is shorter than the axis")


def flat(paddings: Pairs) -> list[int]:
    return [width for pair in paddings for width in pair]


def at(axis: int, rank: int, index: Any) -> tuple[Any, ...]:
    """The subscript that applies an index to one axis."""
    return (*[slice(None)] * (axis % rank), index)


def with_axis(shape: Any, axis: int, lengths: Any) -> Shape:
    """A shape in which some lengths stand for one axis."""
    axis %= len(shape)
    return (*shape[:axis], *lengths, *shape[axis + 1 :])


def channels_second(
    x: Any, data_layout: str, move: Callable[..., Any]
) -> tuple[Any, Callable[[Any], Any]]:
    """x as NCHW, and the function that puts a result back into its layout."""
    if data_layout == "NCHW":
        return x, lambda y: y
    return move(x, -1, 1), lambda y: move(y, 1, -1)
