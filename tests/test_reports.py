"""`opharness report`, and the page in a headless browser."""

import html
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import pytest

from opharness.cli import main
from opharness.reports.files import read_results, write_report
from opharness.results import Result

RUN = {"seed": 0, "level": "default", "places": {"chip": {"available": True, "named": True}}}
NASTY = '</script><img src=x onerror="document.title=1"> [link](x) *bold*'
BROWSER = next(
    filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None
)


def result(op, status="passed", **fields):
    return Result(op, "output", "chip", "float32", status, **{"cases": 5, "worst": 0.1, **fields})


def test_a_baseline_shows_new_failures_lost_coverage_and_errors_that_grew(capsys):
    before = [*map(result, ["abs", "cos", "exp", "log", "sin"]), result("tan", "failed")]
    after = [result("abs"), result("cos", "crashed"), result("exp", worst=0.7), before[-1]]
    write_report(Path("before"), before, RUN)
    write_report(Path("after"), [*after, result("log", "unsupported")], RUN)
    assert main(["report", "after", "--baseline", "before", "--out", "merged"]) == 1
    text = capsys.readouterr().out
    assert text == Path("merged/summary.md").read_text()
    assert "## New failures (1)\n\n- cos output on chip, float32: crashed" in text
    assert re.search(r"## Lost coverage \(2\)\n\n- log .*unsupported\n- sin .*did not run", text)
    assert "## Errors that grew (1)\n\n- exp output on chip, float32: 10% to 70%" in text
    assert main(["report", "before", "--baseline", "before"]) == 0
    assert main(["report", "before"]) == 1


def test_messages_stay_text_in_markdown(capsys):
    write_report(Path("out"), [result("abs", "failed", message=NASTY)], RUN)
    main(["report", "out"])
    assert not re.search(r"(?<!\\)[<\[*]", capsys.readouterr().out)


@pytest.mark.parametrize(
    "content", [b"", b'{"format": 1, "results": [{"op": "ab', b"[1]", b'{"a": 1}', b"\xff\x00\x80"]
)
def test_a_damaged_or_foreign_results_file_gets_one_line(content, capsys):
    Path("results.json").write_bytes(content)
    assert main(["report", "results.json"]) == 4
    assert re.fullmatch(r"ERROR: .*not a results.json.*\n", capsys.readouterr().err)


def test_a_results_file_with_only_the_required_fields_opens_and_a_newer_one_says_so(capsys):
    record = {"op": "abs", "check": "grad", "place": "p", "dtype": "float32", "status": "passed"}
    Path("results.json").write_text(json.dumps({"format": 1, "results": [{**record, "cases": 2}]}))
    assert read_results(Path("."))[0] == [Result(**record, cases=2)]
    Path("results.json").write_text(json.dumps({"format": 2}))
    assert main(["report", "."]) == 4 and "newer opharness" in capsys.readouterr().err


def rendered(results, script=""):
    write_report(Path("out"), results, RUN)
    page = Path("out/index.html")
    page.write_text(page.read_text() + f"<script>{script}</script>")
    flags = "headless disable-gpu disable-quic no-first-run disable-background-networking"
    flags += " disable-component-update disable-sync dump-dom" + " no-sandbox" * (os.geteuid() == 0)
    line = [BROWSER, *(f"--{flag}" for flag in flags.split()), f"--user-data-dir={Path.cwd()}/b"]
    dom = subprocess.run([*line, page.resolve().as_uri()], capture_output=True, text=True).stdout
    return dom.partition("<script")[0]


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_the_page_shows_ten_thousand_results_and_keeps_text_as_text():
    many = [replace(result(f"op{i // 20}"), dtype=f"d{i % 20}") for i in range(10_000)]
    picture = {"output": "out", "shape": [2, 3], "rows": ["001", "009"]}
    dom = rendered([*many, result(NASTY, "failed", message=NASTY, picture=picture)])
    assert dom.count('class="passed"') == 10_000 and "500 of 501 ops passed" in dom
    assert "<img" not in dom and html.escape(NASTY, quote=False) in dom
    assert '<canvas width="3" height="2"' in dom and "<title>opharness report" in dom


@pytest.mark.skipif(not BROWSER, reason="needs Chromium")
def test_the_page_filters_and_shows_the_cell_that_is_clicked():
    script = """
        const form = document.forms[0];
        form.op.value = "soft"; form.status.value = "passed";
        form.dispatchEvent(new Event("input"));
        document.querySelector("td.passed").click();
    """
    dom = rendered(
        [result("abs"), result("softmax", worst=0.42), result("softplus", "failed")], script
    )
    assert re.findall(r"<tr><th>(\w+)", dom) == ["softmax"]
    assert "worst error 42% of its allowance" in dom


def make_failure(failed, kind="values", **fields):
    kinds = {kind: {"cases": ["*+nan*"], "outputs": []}}
    fields = {"cases": 100, "failing": ["*+nan*"], "worst_failure": 3.0, **fields}
    return result("relu", "failed", failed=failed, kinds=kinds, **fields)


def make_known(known, worst_failure=3.0):
    return result("relu", "known_failure", cases=100, known=known, worst_failure=worst_failure)


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        (
            result("abs", cases=99, unsupported=1),
            result("abs", cases=9, unsupported=91),
            "91 cases",
        ),
        (result("abs", cases=100), result("abs", cases=90, excluded=10), "10 cases"),
        (make_failure(10), make_failure(11), "11 cases fail, up from 10"),
        (make_failure(10), make_failure(10, "guard"), "also fails by guard"),
        (make_failure(10), make_failure(10, worst_failure=1e6), "3 to 1e+06 times"),
        (make_failure(10), result("relu", "crashed"), "crashed"),
        (make_failure(0), make_failure(99, failing=["*"]), "fail too"),
        (make_known(10), make_known(50), "50 known to fail"),
        (make_known(10), make_known(10, 1e6), "3 to 1e+06 times"),
        (make_known(10), result("relu", "unsupported", cases=0), "Lost coverage"),
        (make_failure(10), make_failure(10), None),
        (make_failure(10), make_failure(13, cases=110), None),
        (make_failure(10), make_known(10), None),
        (make_failure(10), result("relu", cases=100), None),
    ],
)
def test_a_baseline_fails_on_what_has_grown(old, new, words, capsys):
    write_report(Path("old"), [old], RUN)
    write_report(Path("new"), [new], RUN)
    assert main(["report", "new", "--baseline", "old"]) == bool(words)
    assert (words or "no new failure") in capsys.readouterr().out


def test_a_report_that_cannot_be_written_removes_the_earlier_one(monkeypatch):
    def fail_to_write(path, content):
        raise OSError(28, "No space left on device")

    write_report(Path("out"), [result("abs")], RUN)
    monkeypatch.setattr(Path, "write_bytes", fail_to_write)
    with pytest.raises(OSError, match="No space"):
        write_report(Path("out"), [result("abs", "failed")], RUN)
    assert list(Path("out").iterdir()) == []


@pytest.mark.parametrize("name", ["index.html", "results.json", "summary.md"])
def test_a_file_that_is_no_report_is_not_replaced(name, capsys):
    write_report(Path("run"), [result("abs")], RUN)
    assert [main(["report", "run", "--out", "merged"]) for _ in range(2)] == [0, 0]
    Path(name).write_text('{"results": []}')
    assert main(["report", "run", "--out", "."]) == 4
    assert Path(name).read_text() == '{"results": []}' and name in capsys.readouterr().err
