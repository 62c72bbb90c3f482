"""The catch rate on planted faults, and the false alarms on sound kernels.

python -m benchmarks.catch_rate            all of it
python -m benchmarks.catch_rate --help     parts of it
"""

import argparse
import os
import time
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from functools import partial
from importlib import import_module
from multiprocessing import get_context
from typing import Any

from tqdm import tqdm

from benchmarks.faults.registry import FAULTS, Fault
from benchmarks.sound import SOUND
from opharness.cases.generate import generate
from opharness.checking.check import Job, run_check
from opharness.checking.memo import Memo
from opharness.cli import ENVIRONMENT
from opharness.devices.cpu import Cpu
from opharness.layouts import BY_VALUES
from opharness.registry import find_op
from opharness.results import Result
from opharness.tolerance import Layer

GROUPS = ("seen", "families", "blind", "held_out", "tuned", "unseen", "fresh")
for _group in GROUPS:
    import_module(f"benchmarks.faults.{_group}")  # this files its faults

DTYPES = ("float32", "bfloat16", "float16", "float64")
"""A sound kernel's dtype goes round with the seed."""
Table = dict[str, tuple[float, float]]


def _both(**values: float) -> Table:
    return {dtype: (value, value) for dtype, value in values.items()}


_TORCH = {
    "float64": (1e-7, 1e-7),
    "float32": (1e-5, 1.3e-6),
    "float16": (1e-5, 1e-3),
    "bfloat16": (1e-5, 1.6e-2),
}
_PADDLE = {"float64": 1e-5, "float32": 1e-5, "float16": 1e-3, "bfloat16": 1e-2}
PEERS: dict[str, tuple[Table, Table]] = {  # (atol, rtol), for outputs and for gradients
    "PyTorch": (_TORCH, _TORCH),
    "Paddle": (
        {dtype: (atol, 1e-5) for dtype, atol in _PADDLE.items()},
        {dtype: (atol, 5e-3) for dtype, atol in _PADDLE.items()},
    ),
    "JAX": (
        _both(float64=1e-15, float32=1e-6, float16=1e-3, bfloat16=1e-2),
        _both(float64=1e-5, float32=2e-3, float16=1e-2, bfloat16=1e-1),
    ),
}


def verdict(
    name: str,
    dtype: str,
    kernel: Callable[..., Any],
    seed: int,
    peer: str = "",
    memo: Memo | None = None,
    sizes: int = 0,
) -> Result:
    """The default level, under our rule or a peer's table. Cases and guards are ours in both."""
    job = Job(find_op(name), dtype, Cpu(), function=kernel, folder=None, memo=memo)
    if sizes:
        job = replace(job, where=lambda case: set(case.layouts.values()) <= set(BY_VALUES))
    if peer:
        atol, rtol = PEERS[peer][bool(job.op.forward)].get(dtype, (0, 0))
        job = replace(job, layers=(Layer.of(peer, atol=atol, rtol=rtol),), whole=False)
    make = partial(generate, job.op, dtype, "default", seed, shapes=sizes or None)
    return run_check(job, memo.cases((dtype, seed), make) if memo else make())


def outcome(fault: Fault, seed: int, peer: str = "", memo: Memo | None = None) -> str:
    """A fault counts only if the same kernel without it passes."""
    right = verdict(fault.op, fault.dtype, fault.kernel(bug=False), seed, peer, memo)
    if right.status != "passed":
        return "rejected without its fault"
    wrong = verdict(fault.op, fault.dtype, fault.kernel(bug=True), seed, peer, memo)
    return "caught" if wrong.status == "failed" else "missed"


def _faults_of(op: str, groups: Sequence[str], seed: int, peers: Sequence[str]) -> list[Any]:
    faults = sorted((f for f in FAULTS if f.op == op and f.group in groups), key=lambda f: f.dtype)
    memo = Memo()
    return [
        (p, f.group, f.narrow, f.name, outcome(f, seed, p, memo)) for f in faults for p in peers
    ]


def _sound_of(op: str, seed: int, peers: Sequence[str], sizes: int) -> list[Any]:
    dtype, memo, rows = DTYPES[seed % len(DTYPES)], Memo(), []
    for sound in (sound for sound in SOUND if sound.op == op):
        for peer in peers:
            rows.append(
                (
                    peer,
                    sound.make,
                    seed,
                    verdict(op, dtype, sound.kernel, seed, peer, memo, sizes),
                )
            )
    return rows


def faults(pool: ProcessPoolExecutor, groups: Sequence[str], seed: int, peers: list[str]) -> bool:
    ops = dict.fromkeys(fault.op for fault in FAULTS if fault.group in groups)
    futures = [pool.submit(_faults_of, op, groups, seed, peers) for op in ops]
    rows = [row for future in tqdm(futures, mininterval=10) for row in future.result()]
    for peer, group, _, name, found in rows:
        if not peer and found != "caught":
            print(f"{found}: {group}/{name}")
    for peer in peers:
        for group in groups:
            for narrow in (False, True):
                counts = Counter(row[4] for row in rows if row[:3] == (peer, group, narrow))
                kind = f"{peer or 'opharness'}, {group}, {'narrow' if narrow else 'broad'}"
                print(f"{kind}: {counts.total()} faults, {dict(counts)}", flush=True)
    return all(row[4] != "rejected without its fault" for row in rows if not row[0])


def false_alarms(pool: ProcessPoolExecutor, seeds: range, peers: list[str], sizes: int) -> bool:
    """The peers' tables run on the first four seeds, which is one for each dtype."""
    ops = dict.fromkeys(sound.op for sound in SOUND)
    jobs = [(op, seed, peers if seed < 4 else [""], sizes) for seed in seeds for op in ops]
    runs: Counter[str] = Counter()
    alarms: Counter[str] = Counter()
    for future in tqdm([pool.submit(_sound_of, *job) for job in jobs], mininterval=10):
        for peer, make, seed, result in future.result():
            runs[peer] += 1
            alarms[peer] += result.status != "passed"
            if not peer and result.status != "passed":
                print(f"false alarm: {make}, seed {seed}: {result.message}", flush=True)
    for peer, count in runs.items():
        print(
            f"{peer or 'opharness'}: {alarms[peer]} false alarms in {count} runs of sound kernels"
        )
    return not alarms[""]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--groups", nargs="*", default=GROUPS, choices=GROUPS)
    parser.add_argument(
        "--seed", type=int, default=0, help="of the faults, and the first sound one"
    )
    parser.add_argument("--sound-seeds", type=int, default=20, metavar="N")
    parser.add_argument(
        "--sizes", type=int, default=0, help="for sound kernels, only so many sizes, and no layouts"
    )
    parser.add_argument("--peers", nargs="*", default=list(PEERS), choices=list(PEERS))
    parser.add_argument("--workers", type=int, default=os.cpu_count())
    options, start = parser.parse_args(), time.monotonic()
    os.environ.update(ENVIRONMENT)
    with ProcessPoolExecutor(options.workers, get_context("spawn")) as pool:
        peers, seeds = ["", *options.peers], range(options.seed, options.seed + options.sound_seeds)
        fair = faults(pool, options.groups, options.seed, peers) & false_alarms(
            pool, seeds, peers, options.sizes
        )
    print(f"{time.monotonic() - start:.0f} s")
    return int(not fair)


if __name__ == "__main__":
    raise SystemExit(main())
