"""Faults in binary ops and activations."""

import numpy as np

from benchmarks.faults.blind.dispatch import GRAIN, as_dense, dense, head
from benchmarks.faults.fresh.loads import from_boundary, misaligned, pitched
from benchmarks.faults.registry import fault
from benchmarks.faults.seen.mistakes import State, clobber
from benchmarks.faults.tuned.paths import transposed
from benchmarks.sound import elementwise as sound
from benchmarks.sound.arithmetic import Array, rounded


def _flat(x: Array, y: Array, least: int) -> bool:
    """Whether one flat loop of at least `least` steps serves both operands."""
    return x.shape == y.shape and x.size >= least and dense(x, y)


@fault("add", "layout", narrow=True)
def add_transposing_tiles_guard_the_wrong_extent(bug: bool, x: Array, y: Array) -> Array:
    """The tile that turns a transposed `y` round tests its column against the number of rows."""
    tiled = x.shape == y.shape and x.ndim >= 2 and min(x.shape[-2:]) >= 32
    if bug and tiled and dense(x) and transposed(y):
        y = y.copy()
        y[..., y.shape[-2] :] = 0
    return sound.add(x, y)


@fault("add", "values", dtype="int8", narrow=True)
def add_of_bytes_saturates_in_the_vector_body(bug: bool, x: Array, y: Array) -> Array:
    """The vector loop uses the saturating instruction, though the scalar loop wraps."""
    out = np.array(np.add(x, y), order="C")
    if bug and _flat(x, y, 128):
        body = x.size // 32 * 32
        out.flat[:body] = np.clip(x.astype(np.int16) + y, -128, 127).ravel()[:body]
    return out


@fault("subtract", "layout", narrow=True)
def subtract_takes_reversed_rows_for_contiguous(bug: bool, x: Array, y: Array) -> Array:
    """The test for the vector loop looks at the magnitude of the inner stride."""
    if bug and y.ndim and y.shape[-1] >= 64 and y.strides[-1] == -y.itemsize:
        y = y[..., ::-1]
    return sound.subtract(x, y)


@fault("multiply", "layout", dtype="float16", narrow=True)
def multiply_checks_the_alignment_of_x_alone(bug: bool, x: Array, y: Array) -> Array:
    """An aligned `x` selects vector loads for both operands."""
    if bug and _flat(x, y, 1024) and head(x) == 0 and misaligned(y):
        y = from_boundary(y)
    return sound.multiply(x, y)


@fault("multiply", "attribute", narrow=True)
def multiply_broadcast_indexer_holds_four_axes(bug: bool, x: Array, y: Array) -> Array:
    """The offsets of a broadcast `y` come from its last four axes."""
    if bug and y.ndim >= 5 and 0 < y.size < x.size:
        y = np.broadcast_to(y[(0,) * (y.ndim - 4)], y.shape)
    return sound.multiply(x, y)


@fault("divide", "values", narrow=True)
@rounded
def divide_vector_reciprocal_flushes_to_zero(bug: bool, x: Array, y: Array) -> Array:
    """The fast division gives zero for a divisor above 2**126, whose reciprocal is subnormal."""
    if bug and _flat(x, y, 64):
        return np.where(abs(y) > 2.0**126, x * 0, x / y)
    return sound.divide(x, y)


@fault("divide", "aliasing", narrow=True)
@rounded
def divide_inverts_a_shared_row_in_place(bug: bool, x: Array, y: Array) -> Array:
    """A divisor that many rows share is inverted once, in the caller's buffer."""
    out = sound.divide(x, y)
    if bug and y.ndim == 1 and y.size >= 8 and out.size >= 64 * y.size:
        clobber(y, 1 / y)
    return out


@fault("pow", "values", dtype="bfloat16", narrow=True)
@rounded
def pow_by_squaring_forgets_the_reciprocal(bug: bool, x: Array, y: Array) -> Array:
    """Whole scalar exponents up to 8 are multiplied out; only -1 and -2 have their own code."""
    if bug and y.size == 1 and x.size >= 16 and y.item() in range(-8, -2):
        y = -y
    return sound.power(x, y)


@fault("maximum", "values")
@rounded
def maximum_is_midpoint_plus_half_the_distance(bug: bool, x: Array, y: Array) -> Array:
    """The branch-free formula cancels when the loser is far larger in magnitude."""
    if bug:
        return np.where(np.isfinite(x - y), (x + y + abs(x - y)) / 2, np.maximum(x, y))
    return sound.maximum(x, y)


@fault("maximum", "values", dtype="uint8", narrow=True)
def maximum_against_a_scalar_byte_is_signed(bug: bool, x: Array, y: Array) -> Array:
    """The kernel that splats a scalar is shared with int8."""
    if bug and y.size == 1 and x.size >= 64 and dense(x):
        return np.maximum(x.view(np.int8), y.view(np.int8)).view(np.uint8)
    return np.asarray(np.maximum(x, y))


@fault("minimum", "values", dtype="bfloat16", narrow=True)
@rounded
def minimum_against_a_column_orders_bit_patterns(bug: bool, x: Array, y: Array) -> Array:
    """With one bound for each long row, floats are compared as integers: negatives reverse."""
    if bug and x.ndim >= 2 and y.shape == (*x.shape[:-1], 1) and x.shape[-1] >= 32:
        return np.where((x < 0) & (y < 0), np.maximum(x, y), np.minimum(x, y))
    return sound.minimum(x, y)


@fault("remainder", "values", dtype="int32", narrow=True)
def remainder_masks_for_a_negative_power_of_two(bug: bool, x: Array, y: Array) -> Array:
    """The test for a scalar power of two is made on the divisor's magnitude."""
    if bug and y.size == 1 and x.size >= 32 and abs(y.item()).bit_count() == 1:
        return x & np.full_like(y, abs(y.item()) - 1)
    with np.errstate(all="ignore"):
        return np.asarray(np.remainder(x, y))


@fault("fmod", "values", dtype="int64")
def fmod_of_integers_follows_the_divisor(bug: bool, x: Array, y: Array) -> Array:
    """The integer instantiation is that of `remainder`."""
    with np.errstate(all="ignore"):
        return np.asarray(np.remainder(x, y) if bug else np.fmod(x, y))


@fault("atan2", "nonfinite")
@rounded
def atan2_divides_two_infinities(bug: bool, x: Array, y: Array) -> Array:
    """The ratio of the smaller magnitude to the larger has no case for two infinities."""
    out = sound.atan2(x, y)
    return np.where(np.isinf(x) & np.isinf(y), np.nan, out) if bug else out


@fault("gelu", "tail", narrow=True)
def gelu_threads_round_their_share_down(bug: bool, x: Array, *, approximate: bool = False) -> Array:
    """Each of four threads takes `size // 4` elements, and nobody takes the rest."""
    out = sound.gelu(x, approximate=approximate)
    if bug and x.size > GRAIN:
        out.flat[x.size // 4 * 4 :] = 0
    return out


@fault("elu", "cache", dtype="float16", narrow=True, stateful=True)
def elu_builds_its_lookup_table_once(
    bug: bool, state: State, x: Array, *, alpha: float = 1.0
) -> Array:
    """Large inputs go through a table of all 16-bit values, made with the first `alpha` seen."""
    if bug and x.size >= 16384:
        alpha = state.setdefault("alpha", alpha)
    return sound.elu(x, alpha=alpha)


@fault("hardswish", "layout", dtype="float16", narrow=True)
def hardswish_row_tails_forget_the_pitch(bug: bool, x: Array) -> Array:
    """The scalar loop after each row's vectors reads the input at the output's offset."""
    if bug and pitched(x) and x.shape[-1] >= 32:
        body = x.shape[-1] // 8 * 8
        x = np.concatenate([x[..., :body], as_dense(x)[..., body:]], axis=-1)
    return sound.hardswish(x)
