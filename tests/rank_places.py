"""Places whose sync batch norm has a fault, or an all-reduce of its own. Ranks import them."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np

from opharness import Unsupported
from opharness.devices.cpu import Cpu


def mean_of_means(all_reduce):
    """The array kernels send their sums with the count last."""
    return lambda sums: all_reduce(sums / sums[-1])


class Faulty(Cpu):
    """Where a fault is in one rank, it is in the one with a single row."""

    name = "faulty"

    def __init__(self, fault="", pids=""):
        self.fault, self.pids = fault, pids

    def note(self, pid):
        if self.pids:
            Path(self.pids, str(pid)).touch()

    def setup(self):
        self.note(os.getpid())

    def teardown(self):
        if self.fault == "leak":
            raise RuntimeError("3 blocks were leaked")

    def find_kernel(self, op, dtype):
        sound = super().find_kernel(op, dtype)
        if self.fault == "alone":
            return lambda *inputs, **attrs: sound(*inputs, **attrs)

        def kernel(*inputs, all_reduce, **attrs):
            odd, fault = len(inputs[0]) == 1, self.fault
            if odd and hasattr(self, fault):
                getattr(self, fault)(inputs[0])
            if fault == "mean-of-means":
                all_reduce = mean_of_means(all_reduce)
            local = fault == "local-grad" and op.endswith("_grad")
            local |= fault == "skips-empty" and not len(inputs[0])
            first, *rest = sound(*inputs, all_reduce=None if local else all_reduce, **attrs)
            if fault == "stale-statistics" and odd:
                rest[0] = inputs[3].copy()
            if fault == "whole-grads" and op.endswith("_grad"):
                rest = map(all_reduce, rest)
            return first, *rest

        return kernel

    def raises(self, x):
        raise ZeroDivisionError("in the odd rank")

    def dies(self, x):
        os.kill(os.getpid(), signal.SIGSEGV)

    def hangs(self, x):
        self.note(subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"]).pid)
        time.sleep(600)

    def declines(self, x):
        raise Unsupported("one row")

    def overruns(self, x):
        np.lib.stride_tricks.as_strided(x.reshape(-1), (x.size + 1,))[-1] = 0


class OwnAllReduce(Cpu):
    name = "own"

    def __init__(self, drops_last=False):
        self.drops_last = drops_last

    def all_reduce(self, tensor, group):
        return sum(group.gather(tensor)[: group.size - self.drops_last])
