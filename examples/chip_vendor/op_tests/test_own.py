"""The vendor's own tests, beside the shipped suite."""

from opharness import OpTest


class TestWideRows(OpTest):
    op_type = "sum"

    def test_output(self, pytestconfig):
        x = self.rng.standard_normal((3, 5000))
        self.inputs, self.attrs = {"X": x.astype(pytestconfig.option.dtype)}, {"axis": 1}
        self.check_output()
