"""The command `opharness model`."""

import argparse
from pathlib import Path

from opharness.errors import UsageError, listed


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.description = "Run each node of a model on a place, with the reference's inputs."
    parser.add_argument("file", type=Path, help="an .onnx or .pdmodel file")
    parser.add_argument("--place", action="append", help="where to run it; default: cpu")
    parser.add_argument("--inputs", type=Path, metavar="FILE.npz", help="others are generated")
    parser.add_argument(
        "--dim", action="append", default=[], metavar="NAME=N", help="set a dynamic dimension"
    )
    parser.add_argument(
        "--skip-op", action="append", metavar="OP", help="ops whose nodes need not be checked"
    )
    parser.add_argument("--seed", type=int, default=0, help="of the generated inputs")


def _dims(settings: list[str]) -> dict[str, int]:
    dims = {}
    for setting in listed("--dim", settings):
        name, _, size = setting.rpartition("=")
        if not (name and size.isdecimal() and int(size)):
            raise UsageError(f"write --dim as NAME=N, with N from 1, not {setting!r}")
        dims[name] = int(size)
    return dims


def run(arguments: argparse.Namespace) -> int:
    from opharness.archive import read_arrays
    from opharness.config import load_config
    from opharness.models.checking import check_model
    from opharness.models.feed import completed
    from opharness.models.load import load_model
    from opharness.models.report import report
    from opharness.places import require_place
    from opharness.registry import find_op

    if arguments.seed < 0:
        raise UsageError("--seed must not be negative")
    dims, config = _dims(arguments.dim), load_config(Path.cwd())
    places = [require_place(spec) for spec in listed("--place", arguments.place) or ["cpu"]]
    config.check_op_names()
    skipped_ops = [find_op(name).name for name in listed("--skip-op", arguments.skip_op)]
    given = (
        read_arrays(arguments.inputs, "an .npz file of plain arrays") if arguments.inputs else {}
    )
    model, _ = load_model(arguments.file, dims=dims, inputs=given)
    feed = completed(model, given, arguments.seed)
    if model.dims:
        print("dimensions:", ", ".join(f"{name}={size}" for name, size in model.dims.items()))
    if made := [name for name in feed if name not in given]:
        print("generated inputs:", ", ".join(made if len(made) <= 8 else [*made[:8], "..."]))
    clean = True
    for place in places:
        checked = check_model(model, feed, place, config, skipped_ops)
        print("\n".join(report(checked, place)))
        clean &= checked.clean
    return int(not clean)
