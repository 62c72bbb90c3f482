"""The cases outside oneDNN's documented domain, or that it defines differently. They do not run."""

import numpy as np

from opharness import Case
from opharness.dtypes import is_float

_WITHOUT_VNNI = ("sse41", "avx", "avx2", "avx512_core")


def _overflows_8_bits(case: Case) -> bool:
    is_arithmetic = case.op.name in ("add", "subtract", "multiply", "negative")
    if not is_arithmetic or case.dtype not in ("int8", "uint8"):
        return False
    result = getattr(np, case.op.name)(*(x.astype(np.int64) for x in case.arrays.values()))
    return bool((result != result.astype(case.dtype)).any())


def _rounds_or_saturates(case: Case) -> bool:
    if case.op.name != "cast" or case.attrs["dtype"] not in ("int32", "int8", "uint8"):
        return False
    x, limits = case.inputs["x"].astype(np.float64), np.iinfo(case.attrs["dtype"])
    return bool((np.clip(np.rint(x), limits.min, limits.max) != np.trunc(x)).any())


def _pair_may_saturate(case: Case) -> bool:
    """A signed x is shifted to unsigned, and neighbours along the inner axis form the pairs."""
    x, y = (case.inputs[name].astype(np.int32) for name in "xy")
    if not (x.size and y.size):
        return False
    terms = (x.reshape(-1, len(y)).max(0) + 128 * (case.dtype == "int8")) * np.abs(y).max(1)
    return bool((terms[:-1] + terms[1:] > 32767).any())


def get_exclusion_reason(case: Case, isa: str) -> str | None:
    if any(np.isnan(x).any() for x in case.arrays.values() if is_float(x)):
        return "NaN is outside oneDNN's input domain"
    if case.op.name == "quantized_matmul" and isa in _WITHOUT_VNNI and _pair_may_saturate(case):
        return "without VNNI, the sum of two 8-bit products must fit in 16 bits"
    if _overflows_8_bits(case):
        return "8-bit results saturate, where the reference wraps"
    if _rounds_or_saturates(case):
        return "a conversion to integers rounds to nearest and saturates"
    if case.op.name == "rsqrt" and (case.inputs["x"] == -np.inf).any():
        return "rsqrt runs as pow(x, -0.5), which IEEE 754 defines as 0 at -inf"
    return None
