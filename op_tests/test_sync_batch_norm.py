"""Sync batch norm in two and three processes, against the reference for the whole batch."""

import itertools

import numpy as np

from opharness import OpTest
from opharness.ranks import Ranks

BATCH, CHANNELS, SIZE = 12, 5, (3, 7)


class TestSyncBatchNormTwoRanks(OpTest):
    """One test for each group, because starting its processes is most of the cost."""

    op_type = "sync_batch_norm"
    dtypes: tuple[str, ...] = ("float32", "float16")
    splits: tuple[tuple[int, ...], ...] = ((3, 9), (6, 6), (11, 1), (0, 12), (12, 0))

    def batch(self, layout: str) -> dict[str, np.ndarray]:
        """Each sample has its own level, so no shard has the statistics of the whole."""
        shape = (BATCH, CHANNELS, *SIZE) if layout == "NCHW" else (BATCH, *SIZE, CHANNELS)
        x = self.rng.standard_normal(shape) + np.linspace(-2, 3, BATCH).reshape(-1, 1, 1, 1)
        scale, bias, mean, spread = self.rng.standard_normal((4, CHANNELS))
        inputs = {"X": x, "Scale": scale, "Bias": bias, "Mean": mean, "Variance": spread**2 + 0.5}
        return {name: array.astype(self.dtype) for name, array in inputs.items()}

    def test_shards(self) -> None:
        with Ranks(self.place, self.splits[0]) as ranks:
            self.check_output_with_place(ranks)  # the generated cases
            self.check_grad_with_place(ranks)
            for layout, shards in itertools.product(("NCHW", "NHWC"), self.splits):
                ranks.divide(shards)
                self.inputs, self.attrs = self.batch(layout), {"data_layout": layout}
                self.check_output_with_place(ranks)
                self.check_grad_with_place(ranks)


class TestSyncBatchNormThreeRanks(TestSyncBatchNormTwoRanks):
    dtypes = ("float32",)
    splits = ((2, 3, 7), (4, 4, 4), (0, 5, 7), (8, 0, 4), (1, 11, 0), (0, 12, 0))
