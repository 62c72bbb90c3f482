"""The subcommands of `opharness`. Each imports what it needs, and returns the exit status."""

from argparse import Namespace
from pathlib import Path

from opharness.errors import UsageError, listed


def places(arguments: Namespace) -> int:
    """List the places: available, or why not."""
    from opharness.place import versions_of
    from opharness.places import Missing, open_place, registered
    from opharness.reports.summary import table

    rows = []
    for spec in listed("--place", arguments.place) or registered():
        place = open_place(spec, named=bool(arguments.place))
        if place is None:
            rows.append([spec, "when named", f"see: opharness places --place {spec}"])
        elif isinstance(place, Missing):
            rows.append([spec, "unavailable", place.reason])
        else:
            versions = (f"{name} {version}" for name, version in versions_of(place).items())
            rows.append([spec, "available", ", ".join(versions)])
    print("\n".join(table(rows)))
    return int(bool(arguments.place) and any(row[1] == "unavailable" for row in rows))


def ops(arguments: Namespace) -> int:
    """List the ops and dtypes that each place supports."""
    from opharness.reports.support import support_table

    print("\n".join(support_table(listed("--place", arguments.place))))
    return 0


def replay(arguments: Namespace) -> int:
    """Run a saved case again."""
    from opharness.kernel_check import replay

    result = replay(arguments.file, arguments.place)
    print(result if result.status == "passed" else result.message)
    return int(result.status != "passed")


def tune(arguments: Namespace) -> int:
    """Propose the tightest tolerances that a place's errors justify."""
    from opharness.cases.sizes import level_named
    from opharness.config import load_config
    from opharness.dtypes import DTYPES, dtype_name
    from opharness.places import require_place
    from opharness.registry import every_op, forward_ops
    from opharness.tuning.pool import Pool
    from opharness.tuning.tune import Tuner, keys_of

    level_named(arguments.op_level)
    if arguments.seeds < 1 or (arguments.write and arguments.check):
        raise UsageError("--seeds must be at least 1, and --check goes without --write")
    place = require_place(arguments.place)
    config = load_config(Path.cwd())
    config.check_op_names()
    every = [*every_op().values()]
    chosen = forward_ops(listed("--op-type", arguments.op_type)) or every
    dtypes = [*map(dtype_name, listed("--op-dtype", arguments.op_dtype))] or [*DTYPES]
    keys = list(keys_of(place, chosen, dtypes))
    with Pool(place, arguments.op_level) as pool:
        tuner = Tuner(place, config, pool, arguments.seeds)
        if arguments.check:
            return tuner.check_entries(list(keys_of(place, every, [*DTYPES])), keys)
        return tuner.tune(keys, arguments.write)


def report(arguments: Namespace) -> int:
    """Merge results, print a Markdown summary, and compare with a baseline."""
    from opharness.reports.baseline import find_regressions
    from opharness.reports.files import check_report_directory, read_results, write_report
    from opharness.reports.markdown import markdown
    from opharness.reports.merge import merged
    from opharness.reports.summary import problems
    from opharness.results import FAILURES, write_atomically

    if arguments.out:
        check_report_directory(arguments.out, ("results.json", "index.html", "summary.md"))
    baseline = read_results(arguments.baseline)[0] if arguments.baseline else None
    results, run = merged(arguments.results, arguments.out)
    worse = {} if baseline is None else find_regressions(results, baseline)
    text = markdown(results, run, worse)
    if arguments.out:
        write_report(arguments.out, results, run)
        write_atomically(arguments.out / "summary.md", text.encode())
    print(text, end="")
    failed = any(worse.values()) if worse else any(r.status in FAILURES for r in results)
    return int(failed or not results or bool(problems(results, run)))


def draft(arguments: Namespace) -> int:
    """Print known-failure entries for a run's failures, for you to give the reasons."""
    from opharness.reports.draft import draft
    from opharness.reports.files import read_results

    print(draft(read_results(arguments.results)[0]) or "# No case failed.")
    return 0


def new_place(arguments: Namespace) -> int:
    """Write an installable adapter package for a new place."""
    from opharness.scaffold import write_adapter

    folder = write_adapter(arguments.name, Path.cwd())
    print(f"Wrote {folder.name}/. Next: pip install -e ./{folder.name} && pytest {folder.name}")
    return 0
