"""The `opharness` command."""

import argparse
import os
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

from opharness import commands
from opharness.errors import Unavailable, UsageError
from opharness.lifetime import fail_on_c_exit

USAGE_ERROR = 4
"""pytest's exit code for it."""
ENVIRONMENT = {
    # Workers share the cores. A serial run gets the same settings, and so the same results.
    "OPENBLAS_NUM_THREADS": "1",
    "OMP_WAIT_POLICY": "passive",
}


def _parser() -> argparse.ArgumentParser:
    from importlib.metadata import version

    from opharness.models import command as model

    parser = argparse.ArgumentParser("opharness", description="Check op kernels on any device.")
    parser.add_argument("--version", action="version", version=version("opharness"))
    parsers = parser.add_subparsers(required=True, metavar="COMMAND")
    parsers.add_parser("run", help="run the shipped suite, or a path; takes pytest's options")

    def command(action: Callable[..., int], name: str = "") -> argparse.ArgumentParser:
        text = action.__doc__
        new = parsers.add_parser(name or action.__name__, help=text, description=text)
        new.set_defaults(action=action)
        return new

    for action in (commands.places, commands.ops):
        command(action).add_argument("--place", action="append", help="only these places")
    replay = command(commands.replay).add_argument
    replay("file", type=Path)
    replay("--place", help="default: the place on which it failed")
    tune = command(commands.tune).add_argument
    tune("--place", required=True)
    tune("--op-type", action="append", metavar="OP", help="only these ops")
    tune("--op-dtype", action="append", metavar="DTYPE", help="only these dtypes")
    tune("--op-level", default="default", metavar="LEVEL", help="quick, default or deep")
    tune("--seeds", type=int, default=5, metavar="N", help="how many to measure on; default: 5")
    tune("--write", action="store_true", help="put the tolerances in opharness.toml")
    tune("--check", action="store_true", help="fail on entries that are idle or far too loose")
    report = command(commands.report).add_argument
    report("results", nargs="+", type=Path, help="results.json files, or their folders")
    report("--out", "-o", type=Path, metavar="DIR", help="write the merged report there")
    report("--baseline", type=Path, help="fail only on what is worse than in these results")
    command(commands.draft).add_argument("results", type=Path, help="a results.json or its folder")
    model.add_arguments(command(model.run, "model"))
    new_place = command(commands.new_place, "new-place").add_argument
    new_place("name", help="such as mychip; the package is written to a folder of that name")
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    os.environ.update({**ENVIRONMENT, **os.environ})
    if words[:1] == ["run"]:
        from opharness.testing.suite import run

        return run(words[1:])
    arguments = _parser().parse_args(words)
    try:
        with fail_on_c_exit():
            return int(arguments.action(arguments))
    except BrokenPipeError:  # as under `| head`
        return 1
    except MemoryError as error:
        print(f"ERROR: the input does not fit in memory: {error}", file=sys.stderr)
        return USAGE_ERROR
    except (UsageError, Unavailable, OSError) as error:
        print(f"ERROR: {error}", file=sys.stderr)
        return USAGE_ERROR if isinstance(error, UsageError) else 1
