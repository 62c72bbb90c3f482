"""The strategies that families of ops share: elementwise, broadcasting, along an axis, reducing."""

from collections.abc import Callable
from typing import Any

from opharness.cases.draw import ANY_SIZE, Domain, Draw, Shape, Strategy, Tensor

POINTWISE = ("normal", "halves", "tiny", "large", "wide", "near_one", "landmarks")
SUMS = ("normal", "ints", "positive", "sparse", "spike", "offset", "small", "large", "constant")
MOMENTS = ("normal", "ints", "offset", "offset", "small", "large", "spike", "constant", "positive")
LOGITS = ("normal", "ints", "large", "offset", "negative", "rising", "spike", "peak", "constant",
          "extreme")  # fmt: skip
ORDER = ("normal", "ints", "negative", "positive", "rising", "spike", "constant", "near_one",
         "tiny", "extreme")  # fmt: skip
NONFINITE = ("nan", "inf")

PLANE = {"rows": ANY_SIZE, "columns": ANY_SIZE}
MODEL_PLANES = ((64, 784), (64, 768), (256, 49), (197, 192), (48, 1024), (1536, 64), (32, 196),
                (512, 64), (1100, 40), (300, 128))  # fmt: skip
LANES = {"before": ANY_SIZE, "along": ANY_SIZE, "after": ANY_SIZE}
MODEL_LANES = ((96, 768, 1), (32, 1000, 1), (384, 128, 1), (7, 32000, 1), (2, 50257, 1),
               (256, 49, 1), (197, 197, 1), (8, 4096, 1), (2, 21, 4096), (1, 512, 768),
               (16, 1024, 1), (8, 2048, 1), (24, 512, 1), (48, 256, 1), (1, 1031, 128))  # fmt: skip
_ALONG_LANES: dict[str, Any] = {
    "effort": 1200,
    "models": MODEL_LANES,
    "often_one": {"before": 1.5, "along": 0.3, "after": 6},
}

Choose = Callable[[Draw], object]


def attributes(**options: tuple[Any, ...]) -> Choose:
    """Choose each of these attributes from its options, the default first."""
    return lambda d: [d.attr(name, values) for name, values in options.items()]


def any_shape(d: Draw, rows: int, columns: int) -> Shape:
    """A shape of rank 0 to 4."""
    if rows > 3 and d.pick("image", (False, False, True)):  # the columns are its channels
        batch, *pixels = d.split("rows", rows, 3)
        return (batch, columns, *pixels)
    leading = d.dims("rows", rows, 3)
    return leading + (d.dims("columns", columns, 1) if not leading else (columns,))


def plane(build: Callable[..., tuple[Any, ...]], **fields: Any) -> Strategy:
    """A strategy over rows and columns, for `build(d, shape)`."""

    def shaped(d: Draw, rows: int, columns: int) -> tuple[Any, ...]:
        return build(d, any_shape(d, rows, columns))

    defaults: dict[str, Any] = {"effort": 100, "cost": lambda rows, columns: 2 * rows * columns}
    return Strategy(shaped, PLANE, **{**defaults, **fields})


def pointwise(
    domain: Domain | None = None, choose: Choose | None = None, **fields: Any
) -> Strategy:
    """For an elementwise op of one input."""

    def build(d: Draw, shape: Shape) -> tuple[Tensor]:
        if choose:
            choose(d)
        return (Tensor(shape, domain=domain),)

    defaults = {
        "families": POINTWISE,
        "specials": NONFINITE,
        "grad_specials": ("nan",),
        "effort": 150,
    }
    return plane(build, **{**defaults, **fields})


_KEPT = ("111", "000", "001", "110", "010", "100", "011", "101")
"""Which of the outer, middle and inner extents the lean operand has."""
_PATTERNS = (*["equal", "scalar", "row", "row", "column", "image"] * 2, "image")


def _grouped(d: Draw, pattern: str, rows: int, columns: int) -> tuple[list[Shape], str]:
    """The outer, middle and inner dimensions, and which of them the lean operand has."""
    if pattern in ("equal", "scalar"):
        return [any_shape(d, rows, columns), (), ()], "111" if pattern == "equal" else "000"
    if pattern in ("row", "column"):
        return [(), d.dims("rows", rows, 3), (columns,)], "001" if pattern == "row" else "110"
    outer, middle = d.split("rows", rows, 2)
    if pattern == "image":  # a value for each channel, each plane or each pixel
        kept = d.pick("for each", ("010", "010", "110", "110", "101"))
        if rows <= 256 and rows * columns < 32768:  # the rows are the channels
            outer, middle = d.pick("batch", (2, 1, 2, 3)), rows
        return [(outer,), (middle,), d.split("pixels", columns, d.pick("rank", (2, 2, 1)))], kept
    groups = [d.dims("outer", outer), d.dims("middle", middle), d.dims("inner", columns)]
    return groups, d.pick("broadcast", _KEPT)


def broadcast_shapes(d: Draw, count: int, rows: int, columns: int) -> list[Shape]:
    """Shapes that broadcast together: equal, scalar, row, column, channel, any, or crossed."""
    pattern = d.pick("pattern", (*_PATTERNS, "any", "crossed"))
    groups, kept = _grouped(d, pattern, rows, columns)
    other = "".join("10"[int(bit)] for bit in kept) if pattern == "crossed" else "111"
    lean = d.pick("lean operand", (count - 1, *range(count - 1, -1, -1)))

    def shape(bits: str) -> Shape:
        dims = [n if bit == "1" else 1 for bit, group in zip(bits, groups) for n in group]
        if bits[0] == "0" and d.pick("drop ones", (True, True, True, False)):
            while dims and dims[0] == 1:
                dims.pop(0)
        return tuple(dims)

    return [shape(kept if i == lean else other) for i in range(count)]


def broadcasting(
    build: Callable[..., tuple[Any, ...]] | None = None, count: int = 2, **fields: Any
) -> Strategy:
    """For an elementwise op of several inputs. `build(d, *shapes)` may say more about them."""

    def shaped(d: Draw, rows: int, columns: int) -> tuple[Any, ...]:
        shapes = broadcast_shapes(d, count, rows, columns)
        return build(d, *shapes) if build else tuple(map(Tensor, shapes))

    defaults: dict[str, Any] = {
        "families": POINTWISE,
        "specials": NONFINITE,
        "grad_specials": ("nan",),
        "cost": lambda rows, columns: 1.5 * rows * columns,
        "models": MODEL_PLANES,
        "effort": 1050,
    }
    return Strategy(shaped, PLANE, **{**defaults, **fields})


def lane(d: Draw, before: int, along: int, after: int, name: str = "axis") -> tuple[Shape, int]:
    """A shape with these extents around one axis, and that axis, which becomes an attribute."""
    pinned = d.attrs.get(name)
    if pinned is None:
        front, back = d.dims("before", before, 2 + (after == 1)), d.dims("after", after)
    elif pinned >= 0:
        front, back = (
            d.split("before", before, pinned),
            d.dims("after", after if pinned else after * before),
        )
    else:
        last = pinned == -1
        front, back = (
            d.dims("before", before * after if last else before),
            d.split("after", after, -pinned - 1),
        )
    shape = (*front, along, *back)
    return shape, d.axis(name, len(front), len(shape))


def along_axis(build: Callable[..., tuple[Any, ...]] | None = None, **fields: Any) -> Strategy:
    """For an op along one axis. `build(d, shape, axis)` may add inputs and attributes."""

    def shaped(d: Draw, before: int, along: int, after: int) -> tuple[Any, ...]:
        shape, axis = lane(d, before, along, after)
        return build(d, shape, axis) if build else (Tensor(shape, (axis,)),)

    return Strategy(shaped, LANES, **{**_ALONG_LANES, **fields})


def _several_axes(d: Draw, before: int, along: int, after: int, form: str) -> tuple[Shape, Shape]:
    front, back = d.dims("before", before), d.dims("after", after)
    reduced = d.split("along", along, d.pick("axes", (2, 2, 3, 1)) if form == "adjacent" else 2)
    parts = [(front, False), (reduced, True), (back, False)]
    if form == "apart":  # as in (N, C, H, W) over N, H and W
        one, two = (reduced[:1], True), (reduced[1:], True)
        parts = d.pick("gap", ([parts[0], one, parts[2], two], [one, parts[0], two, parts[2]]))
    if form == "image":  # global pooling, or statistics by channel
        pixels, kept = (d.split("along", along, 2), True), (before * after,)
        batch, *plane = d.split("along", along, 3)
        pooled = [((before,), False), pixels, ((after,), False)]
        pooled = pooled if after > 1 else [(d.split("before", before, 2), False), pixels]
        by_channel = [((batch,), True), (kept, False), (tuple(plane), True)]
        parts = d.pick("statistics", (pooled, by_channel))
    dims = [(n, flag) for group, flag in parts for n in group]
    axes = [axis for axis, (_, flag) in enumerate(dims) if flag]
    spelling = d.pick("spelling", ((0, 0, 0), (1, 1, 1), (0, 1, 0), (1, 0, 0)))
    spelled = tuple(axis - len(dims) * negative for axis, negative in zip(axes, spelling))
    d.attrs["axis"] = d.pick("order", (spelled, spelled, spelled[::-1]))
    return tuple(n for n, _ in dims), tuple(axes)


def reducing(
    choose: Callable[[Draw, int], object] | None = None, *, tuples: bool = True, **fields: Any
) -> Strategy:
    """For a reduction over `axis`: None, an integer, or a tuple. `choose(d, n)` adds attributes."""

    def build(d: Draw, before: int, along: int, after: int) -> tuple[Tensor]:
        pinned = d.attrs.get("axis", "free")
        if pinned == "free":
            whole = (
                ["all"] * 4
                if before == after == 1
                else ["all"] * (before * along * after > 0 and after == 1)
            )
            form = d.pick(
                "form", ["one"] * 6 + (["adjacent", "apart", "image"] if tuples else []) + whole
            )
        else:
            form = "all" if pinned is None else "one" if isinstance(pinned, int) else "pinned"
        if form == "one":
            shape, axis = lane(d, before, along, after)
            axes: Shape = (axis,)
        elif form == "all":
            shape = d.dims("before", before * after) + d.dims("along", along, 3)
            d.attrs["axis"], axes = None, tuple(range(len(shape)))
        elif form == "pinned":
            rank = max(3, *(axis + 1 if axis >= 0 else -axis for axis in pinned))
            shape = (*d.split("before", before, rank - 2), along, after)
            axes = tuple({axis % rank: None for axis in pinned})
        else:
            shape, axes = _several_axes(d, before, along, after, form)
        d.flag("keepdims")
        if choose:
            choose(d, along)
        return (Tensor(shape, axes),)

    return Strategy(build, LANES, **{**_ALONG_LANES, **fields})
