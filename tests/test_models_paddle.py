"""Legacy Paddle programs: the two samples, and each rule against Paddle's own executor."""

import json
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest

import opharness
from opharness import UsageError
from opharness.cli import main

if find_spec("paddle") is None:
    pytest.skip("needs paddlepaddle", allow_module_level=True)

from opharness.models.paddle_graph import RULES, messages

DATA = Path(__file__).parent / "data"
SAVED = dict(np.load(DATA / "gradients.npz"))
FEED = {name: SAVED[name] for name in "xyz"}


def close(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


def changed(tmp_path, change, sample="gradients"):
    """A sample, after a change to its block."""
    proto = messages().ProgramDesc.FromString((DATA / f"{sample}.pdmodel").read_bytes())
    change(proto.blocks[0])
    (path := tmp_path / "changed.pdmodel").write_bytes(proto.SerializeToString())
    return path


def test_every_variable_of_the_structure_sample_is_translated_with_its_shape():
    path = DATA / "translate.pdmodel"
    program, names = opharness.load_model(path)
    variables = messages().ProgramDesc.FromString(path.read_bytes()).blocks[0].vars
    assert names.keys() == {variable.name for variable in variables}
    feed = {name: x[:3, :3] for name, x in FEED.items()}
    arrays = program.run(feed, fetch=[names[variable.name][-1] for variable in variables])
    for variable, x in zip(variables, arrays):
        if variable.name != "squeeze_0.tmp_1":  # XShape, which holds nothing
            assert list(x.shape) == list(variable.type.dense_tensor.tensor.dims), variable.name


def test_a_dropouts_backward_op_uses_its_mask(tmp_path):
    def larger(block):
        for variable in (variable for variable in block.vars if variable.name in FEED):
            variable.type.dense_tensor.tensor.dims[:] = 6, 6

    program, names = opharness.load_model(changed(tmp_path, larger, "translate"))
    wanted = ("dropout_0.tmp_1", "dropout_0.tmp_0@GRAD", "layer_norm_0.tmp_2@GRAD")
    mask, above, below = program.run(FEED, [names[name][-1] for name in wanted])
    assert above.all() and 0 < mask.sum() < mask.size
    close(below, above * mask * 2)


def test_the_files_backward_ops_give_paddles_gradients():
    program, names = opharness.load_model(DATA / "gradients.pdmodel")
    for name, x in zip(SAVED, program.run(SAVED, [names[name][-1] for name in SAVED], "cpu")):
        close(x, SAVED[name])
    assert {"layer_norm_grad", "matmul_grad"} <= {node.op.name for node in program.nodes}
    results = {"mean_0.tmp_0", "x@GRAD", "y@GRAD", "z@GRAD"}
    assert {x.name for x in program.outputs} == {names[name][-1].name for name in results}


@pytest.mark.parametrize("composite", [False, True])
def test_our_gradients_of_the_forward_part_give_paddles(tmp_path, composite):
    def forward_only(block):
        del block.ops[9:]

    program, names = opharness.load_model(changed(tmp_path, forward_only))
    assert "x@GRAD" not in names
    sources = [names[name][0] for name in FEED]
    gradients = program.gradients(names["mean_0.tmp_0"][-1], sources, composite=composite)
    for name, x in zip(FEED, program.run(FEED, gradients)):
        close(x, SAVED[f"{name}@GRAD"])


def test_a_reassigned_variable_keeps_each_of_its_values(tmp_path):
    def in_place(block):
        for slot in (slot for op in block.ops for slot in (*op.inputs, *op.outputs)):
            slot.arguments[:] = [n.replace("rsqrt_0.", "matmul_v2_0.") for n in slot.arguments]

    program, names = opharness.load_model(changed(tmp_path, in_place))
    before, after, dx = program.run(FEED, [*names["matmul_v2_0.tmp_0"], names["x@GRAD"][-1]])
    close(after, before**-0.5)
    close(dx, SAVED["x@GRAD"])


def test_a_dynamic_batch_follows_the_feed_and_a_persistable_variable_is_an_input(tmp_path):
    def dynamic(block):
        del block.ops[1:]
        variables = {variable.name: variable for variable in block.vars}
        variables["x"].type.dense_tensor.tensor.dims[0] = -1
        del variables["y"].type.dense_tensor.tensor.dims[0]
        variables["y"].persistable, variables["y"].need_check_feed = True, False

    program, names = opharness.load_model(path := changed(tmp_path, dynamic))
    for batch in (5, 1, 2):
        x, y = FEED["x"][:batch], FEED["y"][0]
        close(program.run({"x": x, "y": y}, [names["elementwise_add_0"][-1]])[0], x + y)
    added = program.gradients(program.outputs[0], names["y"][0])
    with pytest.raises(UsageError, match="added for other input shapes"):
        program.run({"x": FEED["x"], "y": y}, added)
    with pytest.raises(UsageError, match=r"'x' has shape \[batch, 6\], not \[6, 3\]"):
        program.run({"x": FEED["x"][:, :3], "y": y})
    with pytest.raises(UsageError, match="unknown input 'w'"):
        program.run({"x": x, "w": y})
    assert opharness.load_model(path, dims={"batch": 7})[0].outputs[0].shape == (7, 6)


def test_unsupported_ops_are_listed_at_once(tmp_path):
    def foreign(block):
        block.ops[1].type, block.ops[4].type, block.ops[-1].type = "warpctc", "while", "rnn_grad"

    with pytest.raises(UsageError, match=r"unsupported ops: rnn_grad, warpctc, while$"):
        opharness.load_model(changed(tmp_path, foreign))


def test_a_damaged_file_loads_or_gets_one_line(tmp_path):
    content, path = (DATA / "translate.pdmodel").read_bytes(), tmp_path / "damaged.pdmodel"
    for cut in (0, 1, 5000, len(content) - 20):
        path.write_bytes(content[:cut])
        with pytest.raises(UsageError, match="not a legacy Paddle program, or a damaged one"):
            opharness.load_model(path)
    rng, refused = np.random.default_rng(0), 0
    for spot in rng.integers(len(content), size=60):
        path.write_bytes(content[:spot] + bytes([content[spot] ^ 1]) + content[spot + 1 :])
        try:
            opharness.load_model(path)
        except UsageError as error:
            refused += 1
            assert "\n" not in str(error)
    assert refused > 10


@pytest.mark.parametrize("name", ["translate", "gradients"])
def test_the_command_checks_the_samples_on_generated_inputs(name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    assert main(["model", str(DATA / f"{name}.pdmodel")]) == 0
    assert "not checked" not in capsys.readouterr().out


def test_each_rule_and_its_gradient_agree_with_paddles_executor(tmp_path):
    """Paddle builds the ops and their backward ops, in a process where it may go static."""
    script = DATA / "paddle_programs.py"
    done = subprocess.run(
        [sys.executable, script, tmp_path], capture_output=True, text=True, timeout=300
    )
    assert done.returncode == 0, done.stderr[-3000:]
    kinds, problems = json.loads((tmp_path / "kinds.json").read_text()), {}
    for number, kind in enumerate(kinds):
        feed, saved = (dict(np.load(tmp_path / f"{number}.{end}")) for end in ("feed.npz", "npz"))
        try:
            program, names = opharness.load_model(tmp_path / f"{number}.pdmodel", inputs=feed)
            for name, x in zip(saved, program.reference(feed, [names[n][-1] for n in saved])):
                close(x, saved[name])
        except (AssertionError, UsageError) as error:
            problems[f"{number} {kind}"] = str(error)
    assert not problems
    retired = {"fill_zeros_like", "flatten", "flatten2", "squeeze", "unsqueeze", "top_k"}
    retired |= {"transpose"}
    assert RULES.keys() - set(kinds) == {"uniform_random", "gaussian_random", *retired}
