"""Seeded properties of the comparison, tolerance lookup, place names and `opharness.toml`."""

import tracemalloc
from fractions import Fraction
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from opharness import CheckFailed, Override, UsageError, assert_close
from opharness.config import load_config
from opharness.dtypes import DTYPES, FLOATS
from opharness.places import parse_spec
from opharness.results import Key
from opharness.rules import matching
from opharness.testing.shards import members
from opharness.tolerance import TABLE, Layer, stacked

seeded = settings(derandomize=True, database=None, deadline=None, max_examples=150)
numbers = st.floats(-6e4, 6e4).map(lambda x: round(x, 3))
tolerances = st.sampled_from([0, 2.0**-10, 0.25, 1, 3])
words = st.text("abcxyz_019", min_size=1, max_size=5)


def passes(*arrays, **terms):
    try:
        assert_close(*arrays, **terms)
    except CheckFailed:
        return False
    return True


@seeded
@given(numbers, st.floats(-2, 2), tolerances, tolerances, st.sampled_from([*FLOATS, "int32"]))
def test_both_terms_mean_exactly_the_classic_formula(value, gap, atol, rtol, dtype):
    expected, actual = (np.array([x]).astype(DTYPES[dtype]) for x in (value, value + gap))
    e, a = (Fraction(float(x[0])) for x in (expected, actual))
    slack = Fraction(atol) + Fraction(rtol) * abs(e) - abs(a - e)
    if slack == 0 or abs(slack) > 1e-9:
        assert passes(actual, expected, atol=atol, rtol=rtol) == (slack >= 0)


@seeded
@given(st.lists(st.floats(width=16), max_size=9), st.sampled_from(FLOATS), tolerances)
def test_an_array_is_close_to_itself(values, dtype, atol):
    x = np.array(values).astype(DTYPES[dtype])
    assert passes(x, x) and passes(x, x, atol=atol, rtol=0)


@pytest.mark.parametrize("dtype", [*FLOATS, "int64", "uint16"])
def test_a_failure_in_a_large_array_of_any_layout_is_counted_and_found(dtype):
    expected = np.ones((700, 300), DTYPES.get(dtype, dtype))
    actual = expected.copy(order="F")
    actual[3, 4], actual[250, 299], actual[699, 0] = 2, 5, 3
    with pytest.raises(
        CheckFailed, match=r"3 of 210000 .*\nworst: actual\[250, 299\] = 5, reference 1 "
    ):
        assert_close(actual, expected, atol=0.5, rtol=0)


def test_large_integers_are_not_compared_as_floats():
    assert not passes(np.array([2**60 + 2]), np.array([2**60]), atol=1, rtol=0)


def test_the_comparison_takes_little_memory():
    x = np.ones(8_000_000, "float32")
    y = x + 1
    tracemalloc.start()
    assert passes(x, x) and not passes(x, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 << 20


@seeded
@given(st.lists(st.dictionaries(st.sampled_from(["atol", "rtol", "ntol"]), tolerances), max_size=4))
def test_each_layer_changes_only_what_it_names_but_for_the_classic_pair(layers):
    base = TABLE[DTYPES["float32"]]
    before, after = (stacked(base, [Layer("x", t) for t in part]) for part in (layers[:-1], layers))
    last = layers[-1] if layers else {}
    kept = {**vars(before), **({"ntol": 0} if {"atol", "rtol"} <= last.keys() else {})}
    assert all(
        getattr(after, term) == last.get(term, kept[term]) for term in ("atol", "rtol", "ntol")
    )


FILTERS = {"op": ["add", "exp"], "dtype": ["float32", "int8"], "place": ["xpu", "cpu"]}


@seeded
@given(
    st.lists(
        st.fixed_dictionaries({}, optional={k: st.sampled_from(v) for k, v in FILTERS.items()})
    )
)
def test_the_entry_with_more_filters_wins_and_then_the_later(entries):
    rules = [Override(**filters, ntol=i, reason="r") for i, filters in enumerate(entries)]
    fit = [i for i, f in enumerate(entries) if all(f[k] == FILTERS[k][0] for k in f)]
    found = matching(rules, Key("add", "output", "xpu:matmul=int16", "float32"))
    assert [rule.ntol for rule in found] == sorted(fit, key=lambda i: (len(entries[i]), i))


@seeded
@given(st.lists(words, min_size=1, max_size=2), st.dictionaries(words, words))
def test_a_place_name_parses_back_into_its_parts(head, options):
    spec = ":".join([*head, *(f"{key}={value}" for key, value in options.items())])
    assert parse_spec(spec) == (":".join(head), options)


@seeded
@given(st.text("ab:= ,", max_size=9))
def test_any_place_name_parses_or_is_refused(spec):
    try:
        assert all(key and value for key, value in parse_spec(spec)[1].items())
    except UsageError as error:
        assert "key=value" in str(error)


@seeded
@given(st.lists(words), st.integers(1, 7))
def test_shards_are_even_and_hold_each_item_once(groups, count):
    shards = [members(groups, index + 1, count) for index in range(count)]
    assert sorted(i for shard in shards for i in shard) == list(range(len(groups)))
    assert max(map(len, shards)) - min(map(len, shards)) <= 1


CLEAN = '[[tolerance]]\nop = "matmul"\ndtype = "bfloat16"\nntol = 12.0\nreason = "größer"\n'


def config(content):
    Path("opharness.toml").write_bytes(content)
    loaded = load_config(Path.cwd() / "below")
    loaded.check_op_names()
    return loaded


@pytest.mark.parametrize(
    "typed",
    [
        CLEAN.replace("\n", "\r\n"),
        "\ufeff" + CLEAN,
        CLEAN.replace("bfloat16", "BF16"),
        CLEAN.replace("12.0", "12").rstrip(),
    ],
)
def test_the_settings_file_as_people_save_it(typed):
    assert config(typed.encode()) == config(CLEAN.encode())


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.encode("utf-16"), "save it as UTF-8"),
        (CLEAN[:20].encode(), "opharness.toml: "),
        (CLEAN.replace("[[tolerance]]", "[tolerance]").encode(), "in double brackets"),
        (CLEAN.replace("tolerance", "tolerances").encode(), "did you mean 'tolerance'"),
        (CLEAN.replace("ntol", "ntoll").encode(), "did you mean 'ntol'"),
        (CLEAN.replace("12.0", "-1").encode(), "ntol must be a finite number >= 0"),
        (CLEAN.replace("12.0", "nan").encode(), "ntol must be a finite number >= 0"),
        (CLEAN.replace("12.0", '"12"').encode(), "ntol must be a finite number >= 0"),
        (CLEAN.replace("matmul", "matmull").encode(), "did you mean 'matmul'"),
    ],
)
def test_a_broken_settings_file_gets_one_line(content, message):
    with pytest.raises(UsageError, match=message) as caught:
        config(content)
    assert "\n" not in str(caught.value)
