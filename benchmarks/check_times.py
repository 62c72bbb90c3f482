"""The CPU time of `check_kernel` on each op and dtype, with the NumPy kernels of `cpu`.

OPENBLAS_NUM_THREADS=1 python -m benchmarks.check_times [OP ...]
"""

import statistics
import sys
import time
from collections.abc import Iterator

from tqdm import tqdm

from opharness import check_kernel
from opharness.declare import Op
from opharness.devices.cpu import Cpu
from opharness.ops import catalogue
from opharness.registry import find_op
from opharness.tracing.vjp import gradient_of


def _every_op() -> Iterator[Op]:
    for op in catalogue().values():
        yield op
        if op.wrt and not op.audit:  # the gradient of a random op cannot be checked alone
            yield gradient_of(op)


def seconds(op: Op, dtype: str) -> float:
    kernel, start = Cpu().find_kernel(op.name, dtype), time.process_time()
    assert kernel is not None
    check_kernel(op, kernel, dtypes=dtype)
    return time.process_time() - start


def main() -> None:
    ops = list(map(find_op, sys.argv[1:])) or list(_every_op())
    times = {(op.name, dtype): seconds(op, dtype) for op in tqdm(ops) for dtype in op.dtypes}
    for name, dtype in sorted(times, key=times.__getitem__)[-10:]:
        print(f"{name} in {dtype}: {times[name, dtype]:.2f} s")
    single = [t for (_, dtype), t in times.items() if dtype == "float32"]
    for which, some in (("all dtypes", list(times.values())), ("float32", single or [0])):
        mean, median = statistics.mean(some), statistics.median(some)
        print(f"{which}: {len(some)} checks, mean {mean:.2f} s, median {median:.2f} s")


if __name__ == "__main__":
    main()
