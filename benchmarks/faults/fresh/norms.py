"""Faults in layer and group norm."""

from typing import Any

import numpy as np

from benchmarks.faults.blind.dispatch import as_dense, dense, head, stored
from benchmarks.faults.fresh.loads import from_boundary, misaligned, row_sizes
from benchmarks.faults.registry import fault
from benchmarks.faults.seen.mistakes import State
from benchmarks.faults.tuned.paths import image_sizes
from benchmarks.sound import norms as sound
from benchmarks.sound.arithmetic import Array, pairwise, rounded, two_pass, unbroadcast

BLOCKS = 1024  # in the grid of a persistent kernel


def _table(x: Array, attrs: dict[str, Any]) -> tuple[int, int]:
    """The number and the width of a layer norm's rows."""
    return row_sizes(x, sound.trailing_axes(x, attrs.get("begin_norm_axis", -1)))


@fault("layer_norm", "layout", dtype="float16", narrow=True)
def layer_norm_takes_its_bias_for_aligned(
    bug: bool, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Array:
    """The test for the vector kernel leaves out the pointer of the bias."""
    width = _table(x, attrs)[1]
    vectorised = width >= 128 and width % 8 == 0 and dense(x) and head(x) == 0
    if bug and vectorised and bias is not None and misaligned(bias):
        bias = from_boundary(bias)
    return sound.layer_norm(x, scale, bias, **attrs)


@fault("layer_norm", "values", dtype="bfloat16", narrow=True)
def layer_norm_two_launches_pass_the_mean_in_bfloat16(
    bug: bool, x: Array, *affine: Array, **attrs: Any
) -> Array:
    """For very wide rows the statistics go through a buffer of the input's type."""
    if bug and _table(x, attrs)[1] > 2048:
        attrs["affine"] = lambda v, mean, *rest: sound.centred(v, stored(mean, x.dtype), *rest)
    return sound.layer_norm(x, *affine, **attrs)


@fault("layer_norm", "threshold", narrow=True)
def layer_norm_persistent_blocks_keep_their_sum_of_squares(
    bug: bool, x: Array, *affine: Array, **attrs: Any
) -> Array:
    """A block that goes on to a further row resets its mean, but not its other accumulator."""

    def moments(row: Array) -> tuple[Array, Array]:
        mean, m2 = two_pass(row)
        rounds = np.resize(m2, (-(-height // BLOCKS), BLOCKS))
        return mean, rounds.cumsum(0).ravel()[:height]

    height, width = _table(x, attrs)
    if bug and height > BLOCKS and width >= 16:
        attrs["moments"] = moments
    return sound.layer_norm(x, *affine, **attrs)


@fault("layer_norm_grad", "cache", narrow=True, stateful=True)
@rounded
def layer_norm_grad_partial_sums_outlive_the_call(
    bug: bool, state: State, g: Array, x: Array, *affine: Array, **attrs: Any
) -> Any:
    """Many rows add into a workspace that is cleared only when the width changes."""
    dx, dscale, dbias = sound.layer_norm_grad(g, x, *affine, **attrs)
    height, width = _table(x, attrs)
    if bug and dscale is not None and height >= 128 and width >= 32:
        if state.get("width") == width:
            dscale = dscale + state["sums"].reshape(dscale.shape)
        state.update(width=width, sums=dscale)
    return dx, dscale, dbias


@fault("layer_norm_grad", "tail", dtype="float16", narrow=True)
@rounded
def layer_norm_grad_averages_over_the_block_size(
    bug: bool, g: Array, x: Array, *affine: Array, **attrs: Any
) -> Any:
    """The one-block kernel divides its two row sums by the width rounded up to a power of two."""
    dx, *rest = sound.layer_norm_grad(g, x, *affine, **attrs)
    width = _table(x, attrs)[1]
    if bug and 32 < width < 256:
        share = width / (1 << (width - 1).bit_length())
        options = {"total": lambda row: pairwise(row) * share, "moments": two_pass}
        dx = sound.layer_norm_grad(g, x, *affine, **options, **attrs)[0]
    return dx, *rest


@fault("layer_norm_grad", "gradient")
@rounded
def layer_norm_grad_recovers_its_input_from_the_output(
    bug: bool, g: Array, x: Array, scale: Array, bias: Array, **attrs: Any
) -> Any:
    """To save memory the affine step is undone, which a scale of zero does not allow."""
    dx, dscale, dbias = sound.layer_norm_grad(g, x, scale, bias, **attrs)
    if bug and scale is not None:
        scaled = sound.layer_norm(x, scale, bias, **attrs) - (0 if bias is None else bias)
        dscale = unbroadcast(g * scaled / np.where(scale == 0, 1e-5, scale), scale, pairwise)
    return dx, dscale, dbias


@fault("group_norm", "attribute", dtype="float64")
def group_norm_takes_the_unbiased_variance(
    bug: bool, x: Array, *affine: Array, **attrs: Any
) -> Array:
    """The shared routine for moments is called with its default correction."""

    def moments(row: Array) -> tuple[Array, Array]:
        (mean, m2), n = two_pass(row), row.shape[-1]
        return mean, m2 * n / max(n - 1, 1)

    return sound.group_norm(x, *affine, moments=moments if bug else two_pass, **attrs)


@fault("group_norm", "layout", dtype="bfloat16", narrow=True)
def group_norm_derives_the_sample_stride_from_the_shape(
    bug: bool, x: Array, *affine: Array, data_layout: str = "NCHW", **attrs: Any
) -> Array:
    """Large dense samples are read where they lie, as if nothing lay between them."""
    batch, _, positions = image_sizes(x, data_layout)
    if bug and batch > 1 and positions >= 64 and dense(x[0]):
        x = as_dense(x)
    return sound.group_norm(x, *affine, data_layout=data_layout, **attrs)


@fault("group_norm", "threshold", dtype="bfloat16", narrow=True)
def group_norm_channels_last_holds_32_groups(
    bug: bool, x: Array, *affine: Array, groups: int = 1, **attrs: Any
) -> Array:
    """The statistics sit in one warp's lanes, and later groups read those of earlier ones."""

    def moments(row: Array) -> tuple[Array, Array]:
        return two_pass(row[:, np.arange(groups) % 32])

    if bug and attrs.get("data_layout") == "NHWC" and groups > 32:
        attrs["moments"] = moments
    return sound.group_norm(x, *affine, groups=groups, **attrs)


@fault("group_norm_grad", "gradient", narrow=True)
def group_norm_grad_of_large_planes_rereads_the_first_channel(
    bug: bool, g: Array, x: Array, *affine: Array, **attrs: Any
) -> Any:
    """The loop that merges the sums of a group's planes does not advance its pointer."""

    def first_plane(row: Array) -> Array:
        return pairwise(row[..., :positions]) * (row.shape[-1] // positions)

    dx, *rest = sound.group_norm_grad(g, x, *affine, **attrs)
    layout = attrs.get("data_layout", "NCHW")
    positions = image_sizes(x, layout)[2]
    if bug and layout == "NCHW" and positions >= 1024:
        dx = sound.group_norm_grad(g, x, *affine, total=first_plane, moments=two_pass, **attrs)[0]
    return dx, *rest
