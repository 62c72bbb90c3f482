"""Our time beside the fastest peer's, interleaved in one run: `python -m benchmarks.speed`.

Each figure is the best of several rounds, and a peer's is at its best thread count.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
import timeit
import tracemalloc
from collections.abc import Callable, Iterator
from contextlib import chdir, redirect_stderr, redirect_stdout, suppress
from functools import partial
from itertools import islice
from pathlib import Path

import numpy as np
import torch

import opharness
from opharness import ops
from opharness.cases.generate import generate
from opharness.checking.check import Job, run_check
from opharness.devices.cpu import Cpu
from opharness.dtypes import DTYPES
from opharness.reports.files import write_report
from opharness.results import Result
from opharness.testing.given import forward_case, gradient_case

Action = Callable[[], object]
Row = tuple[str, Action, Action]
RNG = np.random.default_rng(0)


def seconds(action: Action) -> float:
    once = timeit.timeit(action, number=1)
    number = int(0.05 / once)
    return timeit.timeit(action, number=number) / number if number > 1 else once


def side_by_side(ours: Action, theirs: Action, rounds: int) -> tuple[float, float]:
    own, other = [], []
    for _ in range(rounds):
        for threads in {1, os.cpu_count() or 1}:
            torch.set_num_threads(threads)
            other.append(seconds(theirs))
            own.append(seconds(ours))
    return min(own), min(other)


def comparisons() -> Iterator[Row]:
    for dtype in ("float32", "float16", "bfloat16"):
        for n in (100, 7_919, 1_000_003, 16_000_000):
            x = RNG.standard_normal(n, np.float32)
            pair = [x, x * (1 + RNG.uniform(-1e-3, 1e-3, n).astype("float32"))]
            tensors = [torch.from_numpy(y).to(getattr(torch, dtype)) for y in pair]
            arrays, terms = [y.astype(DTYPES[dtype]) for y in pair], {"atol": 1e-3, "rtol": 2e-2}
            yield (
                f"assert_close, {dtype}, {n:,} elements",
                partial(opharness.assert_close, *arrays, **terms),
                partial(torch.testing.assert_close, *tensors, **terms),
            )


def _check_grad(inputs: dict[str, np.ndarray]) -> None:
    """What `OpTest.check_grad` does."""
    case = gradient_case(forward_case(ops.batch_norm, inputs, {}, "speed"), RNG, None)
    assert run_check(Job(case.op, case.dtype, Cpu(), whole=False), [case]).status == "passed"


def gradients() -> Iterator[Row]:
    def batch_norm(x: torch.Tensor, scale: torch.Tensor, bias: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.batch_norm(x, None, None, scale, bias, training=True)

    for shape in ((16, 16, 16, 8), (32, 64, 32, 32)):
        arrays = [RNG.standard_normal(shape), *RNG.uniform(0.5, 2, (4, shape[1]))]
        inputs = {name: x.astype("float32") for name, x in zip(ops.batch_norm.inputs, arrays)}
        tensors = [torch.tensor(x, requires_grad=True) for x in arrays[:3]]
        yield (
            f"check_grad, batch norm {shape}, against gradcheck(fast_mode=True)",
            partial(_check_grad, inputs),
            partial(torch.autograd.gradcheck, batch_norm, tensors, fast_mode=True),
        )


def small_cases() -> Iterator[Row]:
    from torch.testing._internal.common_methods_invocations import op_db
    from torch.testing._internal.common_utils import TestCase

    for name in ("add", "sum", "tanh"):
        info = next(info for info in op_db if info.name == name)
        samples = partial(info.reference_inputs, "cpu", torch.float32)

        def theirs(info: object = info, samples: Callable[[], Iterator[object]] = samples) -> None:
            for sample in islice(_forever(samples), 100):
                TestCase().compare_with_reference(info.op, info.ref, sample, exact_dtype=False)

        def ours(name: str = name) -> None:
            op = getattr(ops, name)
            result = run_check(Job(op, "float32", Cpu()), islice(generate(op, "float32"), 100))
            assert result.cases == 100

        yield f"100 small cases of {name}, against OpInfo samples", ours, theirs


def _forever(samples: Callable[[], Iterator[object]]) -> Iterator[object]:
    while True:
        yield from (s for s in samples() if torch.is_tensor(s.input) and s.input.numel() < 1000)


def command(*words: object) -> None:
    subprocess.run([sys.executable, *map(str, words)], capture_output=True)


def starts() -> Iterator[Row]:
    peer = partial(command, "-c", "import torch.testing._internal.common_methods_invocations")
    run = ("-m", "opharness", "run", "--place=cpu", "--op-type=tanh", "--op-dtype=float32")
    script = "import numpy, opharness; opharness.check_kernel('tanh', numpy.tanh)"
    yield (
        "start to verdict, check_kernel, against importing OpInfo",
        partial(command, "-c", script),
        peer,
    )
    yield "start to verdict, opharness run -n 0", partial(command, *run, "-n0"), peer
    yield "start to verdict, opharness run", partial(command, *run), peer


def _failing(least: int) -> str:
    """Find, shrink and save a bug that needs so many elements."""
    with suppress(opharness.CheckFailed):
        opharness.check_kernel("tanh", lambda x: np.tanh(x) + np.float32(x.size >= least))
    return str(max(Path(".opharness/cases").iterdir(), key=os.path.getmtime))


def growth(n: int) -> Iterator[tuple[str, Action]]:
    """Jobs with no peer, at n times their usual size."""
    from onnx import helper, save

    from opharness.cli import main

    dtypes = {"seed": n, "dtypes": ["float32"]}
    yield (
        "check_kernel",
        lambda: [opharness.check_kernel("tanh", np.tanh, **dtypes) for _ in range(n)],
    )
    yield "shrinking", partial(_failing, 6000 * n)
    yield "replay", partial(main, ["replay", _failing(6000 * n)])
    nodes = [helper.make_node("Tanh", [f"x{i}"], [f"x{i + 1}"]) for i in range(100 * n)]
    ends = [[helper.make_tensor_value_info(f"x{i}", 1, [64, 256])] for i in (0, 100 * n)]
    save(helper.make_model(helper.make_graph(nodes, "chain", *ends)), "chain.onnx")
    yield "model", partial(main, ["model", "chain.onnx", "--place=cpu"])
    results = [Result(f"op{i}", "output", "cpu", "float32", "passed", 1) for i in range(3000 * n)]
    write_report(Path("run"), results, {"seed": 0, "level": "default", "places": {}})
    yield "report", partial(main, ["report", "run", "--out=merged"])
    classes = (f"class Test{i}(OpTest):\n    op_type = 'add'\n" for i in range(100 * n))
    Path("test_many.py").write_text("from opharness import OpTest\n" + "".join(classes))
    yield "collection", partial(command, "-m", "pytest", "--collect-only", "test_many.py")


def _cost(action: Action) -> str:
    start = time.perf_counter()
    action()
    elapsed = time.perf_counter() - start
    tracemalloc.start()
    action()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return f"{elapsed:.3g} s, {peak / 2**20:.1f} MiB in this process"


def main() -> None:
    parts = {f.__name__: f for f in (comparisons, gradients, small_cases, starts)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=[*parts, "growth"])
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        for name, ours, theirs in (row for p in options.parts if p in parts for row in parts[p]()):
            own, other = side_by_side(ours, theirs, options.rounds)
            print(
                f"{name}: {own * 1e3:.3g} ms, peer {other * 1e3:.3g} ms, {other / own:.2f}x",
                flush=True,
            )
        for n in (1, 10) if "growth" in options.parts else ():
            for name, action in growth(n):
                with open(os.devnull, "w") as sink, redirect_stdout(sink), redirect_stderr(sink):
                    cost = _cost(action)
                print(f"{name} at {n} times the usual size: {cost}", flush=True)


if __name__ == "__main__":
    main()
