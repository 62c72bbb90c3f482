"""A batch-norm test in Paddle's style, ported. `docs/from-paddle.md` maps the names."""

import numpy as np

from opharness import OpTest


class TestBatchNormOp(OpTest):
    op_type = "batch_norm"
    dtypes = ("float32", "float16", "bfloat16")  # in place of a subclass for each dtype
    data_layout = "NCHW"

    def setUp(self):
        channels = 16 if self.data_layout == "NCHW" else 8
        scale, bias, mean, variance = self.rng.uniform(0.5, 1.5, (4, channels)).astype("float32")
        x = self.rng.standard_normal((16, 16, 16, 8)).astype(self.dtype)  # bfloat16 too
        self.inputs = {"X": x, "Scale": scale, "Bias": bias, "Mean": mean, "Variance": variance}
        self.attrs = {"momentum": 0.1, "epsilon": 1e-5, "data_layout": self.data_layout}
        # No self.outputs and no tolerances: the float64 reference and its noise stand in.

    def test_check_output(self):
        self.check_output(no_check_set=["SavedVariance"], check_prim=True)

    def test_check_grad(self):
        self.check_grad(["X", "Scale", "Bias"], "Y", check_prim=True)

    def test_check_grad_of_x_alone(self):
        upstream = [np.linspace(-1, 1, 32768).reshape(16, 16, 16, 8)]
        self.check_grad(
            ["X"], "Y", no_grad_set={"Scale", "Bias"}, user_defined_grad_outputs=upstream
        )


class TestBatchNormOpNHWC(TestBatchNormOp):
    data_layout = "NHWC"
