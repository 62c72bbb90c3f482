"""What `opharness model` prints."""

import shlex
import textwrap
from collections import Counter
from collections.abc import Iterator

from opharness.models.checking import Checked
from opharness.place import Place
from opharness.programs.graph import Node
from opharness.results import COMPOSITE, Result

_WORDS = {
    "failed": "WRONG",
    "crashed": "CRASHED",
    "timed_out": "TIMED OUT",
    "known_failure": "known to fail",
    "unsupported": "not checked",
}


def _replay(result: Result, place: Place) -> str:
    command = ["opharness", "replay", result.saved, "--place", place.spec or place.label]
    return f"replay: {shlex.join(command)}" if result.saved else "not saved"


def _wrong_nodes(checked: Checked, place: Place) -> Iterator[str]:
    for count, (node, result) in enumerate(checked.wrong):
        name = f"{node.label or node.op.name} ({node.op.name}, {result.dtype})"
        if count:
            yield f"also wrong: {name}; {_replay(result, place)}"
        else:
            yield f"first wrong node: {name}"
            yield textwrap.indent(f"{node!r}\n{result.message}\n{_replay(result, place)}", "  ")


def _remark(node: Node, result: Result, place: Place) -> str:
    """The heading under which a node is listed, unless its own kernel was judged."""
    if result.status == "known_failure":
        return f"known failure ({result.message})"
    if result.status != "unsupported":
        return "run as a composite" if result.check in COMPOSITE else ""
    if not (result.excluded or place.find_kernel(node.op.name, result.dtype)):
        return f"not checked, {place.label} lacks"
    return f"not checked ({result.message.rpartition('no case ran: ')[2]})"


def _remarks(checked: Checked, place: Place) -> Iterator[str]:
    remarks: dict[str, Counter[str]] = {}
    for node, result in checked.nodes:
        if remark := _remark(node, result, place):
            remarks.setdefault(remark, Counter())[f"{node.op.name} {result.dtype}"] += 1
    for remark, counts in sorted(remarks.items()):
        yield f"{remark}: {', '.join(f'{op} x{n}' for op, n in sorted(counts.items()))}"


def _totals(checked: Checked, place: Place) -> Iterator[str]:
    results = [result for _, result in checked.nodes]
    passed = [result for result in results if result.status == "passed"]
    composite = sum(result.check in COMPOSITE for result in passed)
    statuses: Counter[str] = Counter(result.status for result in results)
    parts = [f"{len(passed)} passed" + (f" ({composite} as composites)" if composite else "")]
    parts += [f"{statuses[status]} {word}" for status, word in _WORDS.items() if statuses[status]]
    if passed:
        parts.append(f"worst passing error {max(r.worst for r in passed):.0%} of its allowance")
    yield f"{place.label}: {len(results)} nodes: {', '.join(parts)}"
    if not any(result.cases for result in results):
        yield f"{place.label} checked nothing"
    elif ops := checked.unchecked_ops:
        yield f"FAILED: some nodes were not checked; to accept that, pass --skip-op {','.join(ops)}"


def report(checked: Checked, place: Place) -> Iterator[str]:
    for section in (_wrong_nodes, _remarks, _totals):
        yield from section(checked, place)
