"""Right kernels of different make, for measuring false alarms.

Each computes in float32 (float64 for float64 input) and rounds once to the dtype.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

from benchmarks.sound import elementwise, indexing, linear, norms, reductions, scans
from benchmarks.sound.arithmetic import (
    Kernel,
    blocked,
    lanes,
    pairwise,
    sequential,
    two_pass,
    welford,
)

__all__ = ["SOUND", "Sound"]


@dataclass(frozen=True)
class Sound:
    """One right way to compute an op."""

    op: str
    make: str
    kernel: Kernel


Makes = dict[str, dict[str, Any]]  # the name of a make, and the keywords that select it

_TOTALS = {f.__name__: f for f in (pairwise, sequential, blocked, lanes)}


def _by_total(keyword: str, f: Kernel) -> Makes:
    return {name: {keyword: partial(f, total=total)} for name, total in _TOTALS.items()}


_PLAIN: Makes = {"plain": {}}
_SAVED: Makes = {"saved outputs": {}}
_SUMS: Makes = {name: {"total": total} for name, total in _TOTALS.items()}
_WELFORD: Makes = {"welford": {"moments": welford}}
_MOMENTS = _by_total("moments", two_pass) | _WELFORD
_NORMS = _MOMENTS | {
    "scale and shift": {"affine": norms.scale_and_shift},
    "fused scale and shift": {"affine": norms.fused_scale_and_shift},
}
_EXP_SUMS = _by_total("exp_sum", reductions.shifted_sum) | {
    "online": {"exp_sum": reductions.online_sum}
}
_PAIR_TIES = _SUMS | {"tie to x": {"share": 1.0}, "tie to y": {"share": 0.0}}
_ROW_TIES: Makes = {f"{ties} tie": {"ties": ties} for ties in ("shared", "first", "last")}
_SCANS: Makes = {
    "sequential": {},
    "blocked": {"scan": scans.blocked_scan},
    "doubling": {"scan": scans.doubling_scan},
}
_DOTS: Makes = {
    "blas": {},
    "split k": {"dot": linear.split_k},
    "fused multiply-add": {"dot": linear.fused},
    "pairwise": {"dot": linear.summed_products},
    "sequential": {"dot": partial(linear.summed_products, total=sequential)},
}
_SCATTERS: Makes = {
    "in order": {},
    "in reverse": {"add_at": indexing.in_reverse},
    "segmented": {"add_at": indexing.segmented},
}

_TABLE: list[tuple[str, Kernel, Makes]] = [
    ("add", elementwise.add, _PLAIN),
    ("add_grad", elementwise.add_grad, _SUMS),
    ("subtract", elementwise.subtract, _PLAIN),
    ("subtract_grad", elementwise.subtract_grad, _SUMS),
    ("multiply", elementwise.multiply, _PLAIN),
    ("multiply_grad", elementwise.multiply_grad, _SUMS),
    ("divide", elementwise.divide, _PLAIN),
    ("divide_grad", elementwise.divide_grad, _SUMS),
    ("pow", elementwise.power, _PLAIN),
    ("pow_grad", elementwise.power_grad, _SUMS),
    ("maximum", elementwise.maximum, _PLAIN),
    ("maximum_grad", elementwise.maximum_grad, _PAIR_TIES),
    ("minimum", elementwise.minimum, _PLAIN),
    ("minimum_grad", elementwise.minimum_grad, _PAIR_TIES),
    ("fmod", elementwise.fmod, _PLAIN),
    ("fmod_grad", elementwise.fmod_grad, _SUMS),
    ("remainder", elementwise.remainder, _PLAIN),
    ("remainder_grad", elementwise.remainder_grad, _SUMS),
    ("floor_divide", elementwise.floor_divide, _PLAIN),
    ("atan2", elementwise.atan2, _PLAIN),
    ("atan2_grad", elementwise.atan2_grad, _SUMS),
    ("gelu", elementwise.gelu, _PLAIN),
    ("gelu", elementwise.gelu_without_cancellation, {"no cancellation": {}}),
    ("gelu_grad", elementwise.gelu_grad, _PLAIN),
    ("elu", elementwise.elu, _PLAIN),
    ("elu_grad", elementwise.elu_grad, _PLAIN),
    ("elu_grad", elementwise.elu_grad_saved, _SAVED),
    ("hardswish", elementwise.hardswish, _PLAIN),
    ("hardswish", elementwise.hardswish_multiply_add, {"multiply-add": {}}),
    ("hardswish_grad", elementwise.hardswish_grad, {"open": {}, "closed": {"closed": True}}),
    ("sum", reductions.sum_, _SUMS),
    ("sum_grad", reductions.sum_grad, _PLAIN),
    ("mean", reductions.mean, _SUMS),
    ("mean_grad", reductions.mean_grad, _PLAIN),
    ("prod", reductions.prod, {"sequential": {}}),
    ("prod", reductions.prod_blocked, {"blocked": {}}),
    ("prod_grad", reductions.prod_grad, _PLAIN),
    ("max", reductions.max_, _PLAIN),
    ("max_grad", reductions.max_grad, _ROW_TIES),
    ("min", reductions.min_, _PLAIN),
    ("min_grad", reductions.min_grad, _ROW_TIES),
    ("logsumexp", reductions.logsumexp, _EXP_SUMS),
    ("logsumexp_grad", reductions.logsumexp_grad, _EXP_SUMS),
    ("var", reductions.var, _MOMENTS),
    ("var_grad", reductions.var_grad, _MOMENTS),
    ("argmax", reductions.argmax, _PLAIN),
    ("argmin", reductions.argmin, _PLAIN),
    ("cumsum", scans.cumsum, _SCANS),
    ("cumsum_grad", scans.cumsum_grad, _SCANS),
    ("softmax", scans.softmax, _EXP_SUMS),
    ("softmax_grad", scans.softmax_grad, _SUMS),
    ("softmax_grad", scans.softmax_grad_saved, _SAVED),
    ("log_softmax", scans.log_softmax, _EXP_SUMS),
    ("log_softmax_grad", scans.log_softmax_grad, _SUMS),
    ("log_softmax_grad", scans.log_softmax_grad_saved, _SAVED),
    ("matmul", linear.matmul, _DOTS),
    ("matmul_grad", linear.matmul_grad, _DOTS),
    ("gather", indexing.gather, _PLAIN),
    ("gather_grad", indexing.gather_grad, _SCATTERS),
    ("scatter_add", indexing.scatter_add, _SCATTERS),
    ("scatter_add_grad", indexing.scatter_add_grad, _PLAIN),
    ("layer_norm", norms.layer_norm, _NORMS),
    ("layer_norm_grad", norms.layer_norm_grad, _SUMS | _WELFORD),
    ("group_norm", norms.group_norm, _NORMS),
    ("group_norm_grad", norms.group_norm_grad, _SUMS | _WELFORD),
    ("batch_norm", norms.batch_norm, _NORMS),
    ("batch_norm_grad", norms.batch_norm_grad, _SUMS | _WELFORD),
    ("batch_norm_grad", norms.batch_norm_grad_saved, _SAVED),
]

SOUND: list[Sound] = [
    Sound(op, make, partial(kernel, **keywords))
    for op, kernel, makes in _TABLE
    for make, keywords in makes.items()
]
