"""Loading ONNX models that the tests build, and `opharness model` on them."""

import os
import re
import shlex
import tracemalloc

import numpy as np
import pytest

import opharness
from opharness import UsageError
from opharness.cli import main
from opharness.devices.cpu import Cpu
from opharness.models.feed import completed

onnx = pytest.importorskip("onnx")
RNG = np.random.default_rng(0)


def saved(path, text, opset=17, functions="", **weights):
    """A model from ONNX's text form. A weight is an array, or the shape of a random one."""
    header = f'<ir_version: 9, opset_import: ["": {opset}, "own": 1]>'
    model = onnx.parser.parse_model(f"{header} model {text} {functions}")
    for name, x in weights.items():
        x = RNG.standard_normal(x).astype("float32") / 2 if isinstance(x, tuple) else np.asarray(x)
        model.graph.initializer.append(onnx.numpy_helper.from_array(x, name))
    onnx.save(model, path)
    return str(path)


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def encoder():
    """A transformer block, with its shapes computed as exporters do."""
    text = """(int64[batch, length] ids, int64[batch, length] attention_mask)
        => (float[?, ?, 8] y) {
        tokens = Gather(table, ids)
        sizes = Shape<end = 2>(ids)
        split = Concat<axis = 0>(sizes, heads)
        projected = MatMul(tokens, w)
        by_head = Reshape(projected, split)
        q = Transpose<perm = [0, 2, 1, 3]>(by_head)
        scores = Einsum<equation = "bhqd,bhkd->bhqk">(q, q)
        wide = Unsqueeze(attention_mask, axes)
        seen = Cast<to = 9>(wide)
        masked = Where(seen, scores, low)
        shares = Softmax(masked)
        mixed = MatMul(shares, q)
        back = Transpose<perm = [0, 2, 1, 3]>(mixed)
        whole = Shape(tokens)
        joined = Reshape(back, whole)
        first = Tanh(joined)
        second = Tanh(first)
        y = LayerNormalization(second, scale, bias)
    }"""
    constants = {"heads": [2, -1], "axes": [1, 2], "low": np.float32(-1e4)}
    return saved("encoder.onnx", text, table=(50, 8), w=(8, 8), scale=(8,), bias=(8,), **constants)


@pytest.fixture
def convnet():
    text = """(float[n, 3, 12, 12] image) => (float[n, 5] y) {
        a = Conv<pads = [1, 1, 1, 1], strides = [2, 2]>(image, w)
        b = BatchNormalization(a, scale, bias, mean, variance)
        c = Clip<min = 0.0, max = 6.0>(b)
        d = MaxPool<kernel_shape = [3, 3], pads = [1, 1, 1, 1]>(c)
        e = Upsample(d, scales)
        f = Slice<starts = [1], ends = [-1], axes = [2]>(e)
        g = Pad<pads = [0, 0, 1, 0, 0, 0, 0, 2], value = 0.5>(f)
        h = Softmax<axis = 2>(g)
        i = ReduceMax<axes = [2, 3]>(h)
        j = Squeeze<axes = [2, 3]>(i)
        y = Gemm<transB = 1>(j, dense, offset)
    }"""
    norm = {"scale": (4,), "bias": (4,), "mean": (4,), "variance": np.float32([1, 2, 3, 4])}
    rest = {"scales": np.float32([1, 1, 2, 2]), "dense": (5, 4), "offset": (5,)}
    return saved("convnet.onnx", text, opset=9, w=(4, 3, 3, 3), **norm, **rest)


class BadTanh(Cpu):
    name = "badtanh"


BadTanh.kernel("tanh")(lambda x: np.tanh(x) * x.dtype.type(1.001))


class Sparse(Cpu):
    name = "sparse"

    def find_kernel(self, op, dtype):
        return None if op in ("tanh", "softmax") else super().find_kernel(op, dtype)

    def excludes(self, case):
        return "no tables" if case.op.name == "gather" else None


class Leaky(Cpu):
    name, leaked = "leaky", False

    def teardown(self):
        leaked, self.leaked = self.leaked, False
        assert not leaked, "leak"


@Leaky.kernel("tanh")
def leaky_tanh(x, place):
    place.leaked = True
    return np.tanh(x)


def command(capsys, *words):
    code = main(["model", *map(str, words)])
    return code, *capsys.readouterr()


@pytest.mark.parametrize("name", ["encoder", "convnet"])
def test_a_model_agrees_with_onnx_runtime_at_any_size(name, request):
    runtime = pytest.importorskip("onnxruntime")
    path = request.getfixturevalue(name)
    program, names = opharness.load_model(path)
    other = {"batch": 3, "length": 5} if name == "encoder" else {"n": 1}
    for dims in ({}, other):
        feed = completed(opharness.load_model(path, dims=dims)[0], {}, 0)
        (expected,) = runtime.InferenceSession(path).run(None, feed)
        np.testing.assert_allclose(program.run(feed, [names["y"][-1]])[0], expected, atol=2e-5)


def test_constants_and_shape_computations_are_folded(encoder):
    program, names = opharness.load_model(encoder, dims={"batch": 3, "length": 5})
    assert names["split"][0].value.tolist() == [3, 5, 2, -1]
    assert "concat" not in {node.op.name for node in program.nodes}
    assert list(program.inputs) == ["ids", "attention_mask"]
    with pytest.raises(UsageError, match="'w' is stored in the model"):
        program.run({"w": np.zeros((8, 8))})


def test_a_weight_has_a_gradient_unless_it_was_folded(convnet):
    program, names = opharness.load_model(convnet)
    gradients = program.gradients(program.outputs[0], names["offset"])
    assert program.run(completed(program, {}, 0), gradients)[0].tolist() == [2] * 5
    with pytest.raises(UsageError, match="folded"):
        program.gradients(program.outputs[0], names["dense"])


def test_a_shape_that_is_an_input_needs_its_value_and_follows_the_feed():
    path = saved(
        "m.onnx", "(float[6] x, int64[2] shape) => (float[?, ?] y) {y = Reshape(x, shape)}"
    )
    with pytest.raises(UsageError, match="depends on the input 'shape'"):
        opharness.load_model(path)
    program, _ = opharness.load_model(path, inputs={"shape": [2, 3]})
    for shape in ([2, 3], [6, 1]):
        assert program.run({"x": np.ones(6, "float32"), "shape": shape})[0].shape == tuple(shape)


def test_the_first_of_several_arrays_that_disagree_sets_a_dimension():
    given = {f"x{size}": np.ones(size, "float32") for size in range(3, 30)}
    inputs = ", ".join(f"float[n] {name}" for name in [*given, "last"])
    path = saved("m.onnx", f"({inputs}) => (float[n] y) {{y = Neg(last)}}")
    program, _ = opharness.load_model(path, inputs=given)
    assert [x.size for x in program.inputs.values()] == [*range(3, 30), 3]


def test_branches_and_local_functions_are_inlined():
    text = """(float[n] x) => (float[n] y) {
        size = Size(x)
        long = Greater(size, limit)
        y = If(long) <
            then_branch = a () => (float[n] out) {out = own.Twice<slope = 0.5>(x)},
            else_branch = b () => (float[n] out) {out = own.Twice(x)}>
    }"""
    function = """<domain: "own", opset_import: ["": 17]>
    Twice <slope: float = 0.25> (p, top) => (r) {
        q = LeakyRelu<alpha: float = @slope>(p)
        clipped = Clip(q, , top)
        r = Add(clipped, clipped)
    }"""
    program, _ = opharness.load_model(saved("m.onnx", text, functions=function, limit=2))
    assert program.run({"x": np.float32([-4, 1, 2])})[0].tolist() == [-4, 2, 4]
    assert program.run({"x": np.float32([-4, 1])})[0].tolist() == [-2, 2]


def test_external_data_is_read_and_missed(encoder, tmp_path):
    feed = completed(opharness.load_model(encoder)[0], {}, 0)
    (tmp_path / "far").mkdir()
    options = {"save_as_external_data": True, "location": "weights", "size_threshold": 100}
    onnx.save(onnx.load(encoder), path := tmp_path / "far" / "m.onnx", **options)
    inside, outside = (opharness.load_model(file)[0].run(feed)[0] for file in (encoder, path))
    assert (inside == outside).all()
    (data := path.with_name("weights")).write_bytes(data.read_bytes()[:-9])
    for _ in range(2):
        with pytest.raises(UsageError, match="its data is missing or damaged"):
            opharness.load_model(path)
        data.unlink(missing_ok=True)


def test_unsupported_ops_are_listed_at_once():
    text = """(float[1, 1, 4, 4] x) => (float[?] y) {
        a, where = MaxPool<kernel_shape = [2, 2]>(x)
        b = Det(a)
        c = Relu(b)
        d = own.Magic(c)
        y = Det(d)
    }"""
    with pytest.raises(UsageError, match=r"unsupported ops: Det, MaxPool \(output 2\), own.Magic$"):
        opharness.load_model(saved("m.onnx", text))


def test_a_damaged_file_loads_or_gets_one_line(convnet, tmp_path):
    content, path = (tmp_path / convnet).read_bytes(), tmp_path / "damaged.onnx"
    for junk in (b"", b"<html>not found</html>", content[:100], content[:-30]):
        path.write_bytes(junk)
        with pytest.raises(UsageError, match=r"damaged\.onnx: not an ONNX model, or a damaged"):
            opharness.load_model(path)
    refused = 0
    for spot in [*range(0, 600, 5), *range(len(content) - 100, len(content), 3)]:
        flipped = content[spot] ^ (1, 128)[spot % 2]
        path.write_bytes(content[:spot] + bytes([flipped]) + content[spot + 1 :])
        try:
            opharness.load_model(path)
        except UsageError as error:
            refused += 1
            assert "\n" not in str(error)
    assert refused > 50


def test_generated_inputs_suit_their_use(encoder):
    feed = completed(opharness.load_model(encoder, dims={"length": 400})[0], {}, 0)
    assert set(feed["ids"].flat) == set(range(50))
    assert feed["attention_mask"].sum(1).tolist() == [400, 300]
    logarithm = opharness.load_model(saved("m.onnx", "(float[99] x) => (float[99] y) {y = Log(x)}"))
    assert completed(logarithm[0], {}, 0)["x"].min() > 0


def test_a_right_place_is_clean(encoder, convnet, capsys):
    code, out, err = command(capsys, encoder, "--dim", "batch=1,length=7")
    assert code == 0 and "batch=1, length=7" in out and "100%" in err
    assert re.search(r"cpu: (\d+) nodes: \1 passed", out)
    assert command(capsys, convnet, "--place", "cpu, xpu,", "--skip-op", "pad")[0] == 0


def test_wrong_nodes_are_named_in_order_and_replay(encoder, capsys):
    code, out, _ = command(capsys, encoder, "--place", f"{__name__}:BadTanh")
    assert code == 1 and "2 WRONG" in out
    assert re.findall(r"^(first wrong node|also wrong): (\w+)", out, re.M) == [
        ("first wrong node", "first"),
        ("also wrong", "second"),
    ]
    shrunk, whole = (shlex.split(line) for line in re.findall(r"replay: opharness (.*)", out))
    assert np.load(shrunk[1])["input.x"].size < np.load(whole[1])["input.x"].size
    assert [main(shrunk), main(whole), main([*whole[:2], "--place", "cpu"])] == [1, 1, 0]


def test_a_leak_is_laid_at_its_node(encoder, capsys):
    code, out, _ = command(capsys, encoder, "--place", f"{__name__}:Leaky")
    assert code == 1 and "first wrong node: first" in out and "tear-down raised" in out


@pytest.mark.parametrize(
    ("entry", "shown"),
    [("[[tolerance]]\nrtol = 0.01", "passed"), ("[[known_failure]]", "2 known to fail")],
)
def test_the_settings_file_applies(encoder, capsys, tmp_path, entry, shown):
    (tmp_path / "opharness.toml").write_text(f'{entry}\nop = "tanh"\nreason = "a table"')
    code, out, _ = command(capsys, encoder, "--place", f"{__name__}:BadTanh")
    assert code == 0 and shown in out


def test_what_a_place_lacks_is_listed_and_fails_unless_it_is_left_out(encoder, capsys):
    code, out, _ = command(capsys, encoder, "--place", f"{__name__}:Sparse")
    assert code == 1 and "(1 as composites), 3 not checked" in out
    assert "pass --skip-op gather,tanh" in out
    options = ("--place", f"{__name__}:Sparse", "--skip-op")
    assert [command(capsys, encoder, *options, ops)[0] for ops in ("tanh", "tanh,gather")] == [1, 0]
    assert "sparse lacks: tanh float32 x2" in out and "composite: softmax float32 x1" in out
    assert "not checked (no tables): gather float32 x1" in out
    path = saved("m.onnx", "(float[3] x) => (float[3] y) {y = Tanh(x)}")
    code, out, _ = command(capsys, path, "--place", f"{__name__}:Sparse")
    assert code == 1 and "checked nothing" in out


class Crashing(Cpu):
    name = "crashing"


Crashing.kernel("tanh")(lambda x: os.abort())


def test_a_crash_costs_one_node(capsys):
    path = saved("m.onnx", "(float[3] x) => (float[3] y) {t = Tanh(x) y = Relu(t)}")
    code, out, _ = command(capsys, path, "--place", f"{__name__}:Crashing")
    assert code == 1 and "2 nodes: 1 passed, 1 CRASHED" in out and "opharness replay" in out


def test_given_inputs_are_used_and_nan_is_no_pass(capsys):
    path = saved("m.onnx", "(float[n] x) => (float[n] y) {y = Tanh(x)}")
    np.savez("in.npz", x=np.full(5, np.nan))
    code, out, _ = command(capsys, path, "--inputs", "in.npz")
    assert code == 1 and "n=5" in out and "the reference is all NaN" in out


@pytest.mark.parametrize(
    ("words", "arrays", "message"),
    [
        ("--dim lenght=3", {}, "did you mean 'length'"),
        ("--dim length", {}, "NAME=N"),
        ("--place ,", {}, "--place is empty"),
        ("--place cup", {}, "did you mean 'cpu'"),
        ("--inputs none.npz", {}, "No such file"),
        ("--inputs encoder.onnx", {}, "not an .npz file"),
        ("--inputs in.npz", {"idz": [[1]]}, "did you mean 'ids'"),
        ("--inputs in.npz", {"ids": [1]}, "has shape [batch, length], not [1]"),
        ("--inputs in.npz", {"ids": [[0.5]]}, "'ids' is int64"),
        ("--inputs in.npz", {"ids": [[50]]}, "not valid at"),
        ("--inputs in.npz", {"ids": np.array([[None]])}, "plain arrays"),
    ],
)
def test_bad_input_is_a_usage_error(encoder, capsys, words, arrays, message):
    np.savez("in.npz", **arrays)
    code, _, err = command(capsys, encoder, *words.split())
    assert code == 4 and message in err.splitlines()[-1]


@pytest.mark.parametrize(("name", "message"), [("m.pt", "ends in .onnx"), ("m.onnx", "No such")])
def test_a_foreign_or_missing_file_is_named(name, message):
    with pytest.raises(UsageError, match=f"{name}: .*{message}"):
        opharness.load_model(name)


def test_memory_follows_the_live_values(capsys):
    def peak(length):
        steps = " ".join(f"x{i + 1} = Neg(x{i})" for i in range(length))
        path = saved("m.onnx", f"(float[100000] x0) => (float[100000] x{length}) {{{steps}}}")
        tracemalloc.start()
        assert command(capsys, path)[0] == 0
        size = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return size

    short = peak(4)
    assert peak(60) < short + 5 * 400_000
