"""A known failure, or a tolerance, excuses only what it names."""

from pathlib import Path

import numpy as np
import pytest

from opharness import CheckFailed, UsageError, check_kernel
from opharness.config import load_config

NAN_ENTRY = '[[known_failure]]\nop = "relu"\ncases = ["*+nan*"]\nreason = "NaN gives 0"\n'


def raise_error(x):
    raise RuntimeError("launch failed")


def overwrite_input(x):
    out = np.where(x > 0, x, x.dtype.type(0))
    x[...] = 7
    return out


def overwrite_input_and_raise(x):
    return raise_error(overwrite_input(x))


FAULTS = {
    "values": lambda x: np.where(x > 0, x, x.dtype.type(0)),
    "exception": raise_error,
    "shape": lambda x: np.zeros((*x.shape, 2), x.dtype),
    "dtype": lambda x: x.astype("float64"),
    "guard": overwrite_input,
}


def check_relu(fault):
    def relu(x):
        return fault(x) if np.isnan(x).any() else np.maximum(x, 0)

    return check_kernel("relu", relu, level="quick").results[0]


@pytest.mark.parametrize("kind", FAULTS)
def test_an_entry_excuses_only_its_kinds(kind):
    others = [other for other in FAULTS if other != kind]
    Path("opharness.toml").write_text(f"{NAN_ENTRY}kinds = {others}")
    with pytest.raises(CheckFailed, match=rf'not this failure, which has kinds = \["{kind}"\]'):
        check_relu(FAULTS[kind])
    Path("opharness.toml").write_text(f'{NAN_ENTRY}kinds = "{kind}"')
    assert check_relu(FAULTS[kind]).status == "known_failure"


def test_by_default_an_entry_excuses_only_values():
    Path("opharness.toml").write_text(NAN_ENTRY)
    assert load_config(Path.cwd()).known_failures[0].kinds == ("values",)


def test_a_known_exception_does_not_hide_a_guard_violation():
    Path("opharness.toml").write_text(f'{NAN_ENTRY}kinds = ["exception"]')
    with pytest.raises(CheckFailed, match="input x was changed"):
        check_relu(overwrite_input_and_raise)


def test_an_entry_excuses_only_its_outputs():
    def check_add_grad(x_factor, y_factor):
        return check_kernel(
            "add_grad",
            lambda g, x, y: (g * np.float32(x_factor), g * np.float32(y_factor)),
            where=lambda case: case.shapes["x"] == case.shapes["y"],
            level="quick",
        )

    entry = '[[known_failure]]\nop = "add"\noutputs = ["XGrad"]\nreason = "doubled"'
    Path("opharness.toml").write_text(entry)
    assert check_add_grad(2, 1).results[0].status == "known_failure"
    with pytest.raises(CheckFailed, match=r"y_grad: \d+ of"):
        check_add_grad(2, 2)


@pytest.mark.parametrize(
    ("line", "message"),
    [('kinds = ["value"]', "did you mean 'values'"), ("kinds = []", "list of names")],
)
def test_bad_kinds_are_refused(line, message):
    Path("opharness.toml").write_text(NAN_ENTRY + line)
    with pytest.raises(UsageError, match=message):
        load_config(Path.cwd())


def test_draft_writes_an_entry_for_each_kind(run_tests, command):
    source = """
        class Chip(Cpu):
            name = "chip"
        @Chip.kernel("relu")
        def relu(x):
            if x.size > 500:
                raise RuntimeError("launch failed")
            return np.where(x > 0, x, x.dtype.type(0))
        class TestIt(OpTest):
            op_type, dtypes = "relu", ["float32"]
    """
    run_tests(source, "-k", "output", place="test_it:Chip").assert_outcomes(failed=1)
    draft = command("draft", "report").stdout
    Path("opharness.toml").write_text(draft.replace('reason = ""', 'reason = "a bug"'))
    entries = load_config(Path.cwd()).known_failures
    assert [(e.kinds, e.outputs) for e in entries] == [
        (("exception",), ()),
        (("values",), ("out",)),
    ]
    run_tests(source, "-k", "output", place="test_it:Chip").assert_outcomes(xfailed=1)


@pytest.mark.parametrize(
    ("entry", "passes"),
    [("ntol = 8", False), ("rtol = 0.1", False), ('op = "transpose"\nntol = 8', False)]
    + [('op = "transpose"\nrtol = 0.1\natol = 1e-30', True)],
)
def test_only_an_entry_for_the_op_loosens_an_exact_output(entry, passes):
    def transpose(x, *, perm):
        return (np.transpose(x, perm).astype("float32") * np.float32(0.98)).astype(x.dtype)

    Path("opharness.toml").write_text(f'[[tolerance]]\nplace = "cpu"\n{entry}')
    if passes:
        assert check_kernel("transpose", transpose, dtypes="bfloat16", level="quick").cases
    else:
        with pytest.raises(CheckFailed, match=r"from the table \(exact\)\n"):
            check_kernel("transpose", transpose, dtypes="bfloat16", level="quick")
