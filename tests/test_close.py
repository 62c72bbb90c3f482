"""The short cut that `assert_close` takes on large 16-bit arrays."""

import numpy as np
import pytest

from opharness import CheckFailed, assert_close
from opharness.dtypes import DTYPES


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize(("atol", "rtol"), [(0, 0.01), (1e-5, 1e-3), (1e-7, 0.03), (1e-3, 2)])
@pytest.mark.parametrize("steps", [-33, -4, -2, -1, 1, 2, 4, 33])
@pytest.mark.parametrize("only_finite", [True, False])
def test_every_value_is_judged_by_the_classic_formula(dtype, atol, rtol, steps, only_finite):
    bits = np.arange(65536, dtype=np.uint16)
    expected, actual = bits.view(DTYPES[dtype]), np.roll(bits, steps).view(DTYPES[dtype])
    with np.errstate(all="ignore"):
        e, a = expected.astype(np.float64), actual.astype(np.float64)
        finite = np.isfinite(e) & np.isfinite(a)
        wrong = ~(np.abs(a - e) <= atol + rtol * np.abs(e)) | ~finite
    # What overflows by less than the allowance may be infinite, and NaN is NaN.
    kept = finite if only_finite else finite | (np.isnan(e) != np.isnan(a))
    count = np.count_nonzero(wrong[kept])
    if count:
        with pytest.raises(CheckFailed, match=f"actual: {count} of "):
            assert_close(actual[kept], expected[kept], atol, rtol)
    assert_close(actual[kept & ~wrong], expected[kept & ~wrong], atol, rtol)
