"""A pytest run's op settings, and the items that they make of each `OpTest`."""

import re
import sys
from typing import Any

import numpy as np
import pytest

from opharness.cases.sizes import level_named
from opharness.checking.check import Job
from opharness.checking.crash import TRAIL
from opharness.checking.memo import Memo
from opharness.config import load_config
from opharness.declare import Op
from opharness.dtypes import dtype_name
from opharness.errors import UsageError, listed
from opharness.place import Place, versions_of
from opharness.places import Missing, open_places
from opharness.registry import every_op, forward_ops
from opharness.reports.files import check_report_directory
from opharness.results import COMPOSITE
from opharness.testing import suite
from opharness.testing.ledger import case_folder
from opharness.testing.optest import OpTest
from opharness.testing.shards import digest, members, parse_shard
from opharness.testing.targets import Plan, Target


class Session:
    def __init__(self, config: pytest.Config) -> None:
        option, folder = config.option, config.invocation_params.dir
        self.seed: int = option.op_seed or 0
        self.level: str = option.op_level or "default"
        self.strict: bool = option.op_strict
        self.case: str | None = option.op_case
        self.case_folder = case_folder(config)
        if option.op_report:
            check_report_directory(folder / option.op_report)
        level_named(self.level)
        self.op_types = listed("--op-type", option.op_type)
        self.dtypes = [dtype_name(name) for name in listed("--op-dtype", option.op_dtype)]
        self.config = load_config(folder)
        specs = listed("--place", option.op_place)
        self.named = bool(specs)
        self.places = open_places(specs)
        self.shard = None if option.op_shard is None else parse_shard(option.op_shard)
        self.guarded = bool(TRAIL.path) or config.stash.get(suite.ALONE, False)
        """Each item has a time limit, which ends the process."""
        self._plans: dict[type[OpTest], Plan] = {}
        self._selection = ""
        self._memo = Memo()

    def memo_for(self, job: Job) -> Memo | None:
        """The memo, if more than one place will run the job's cases."""
        places = [place for place in self.places if isinstance(place, Place)]
        if job.check not in COMPOSITE:
            places = [place for place in places if place.find_kernel(job.op.name, job.dtype)]
        return self._memo if len(places) > 1 else None

    def own_items(self, items: list[pytest.Item]) -> list[pytest.Item]:
        """The items of this shard. Those that differ only in their place stay together."""
        if self.shard is None:
            return items
        names = sorted(item.nodeid for item in items)  # a plugin may have shuffled them
        versions = (sys.version_info[:2], np.__version__)
        self._selection = digest(repr((names, self.seed, self.level, *versions)))
        labels = sorted((f"{place.label}-" for place in self.places), key=len, reverse=True)
        groups = [re.sub("|".join(map(re.escape, labels)), "", name) for name in names]
        selected = {names[index] for index in members(groups, *self.shard)}
        return [item for item in items if item.nodeid in selected]

    def check_op_names(self) -> None:
        """Call it after collection, when users' own ops are known."""
        self.config.check_op_names()
        forward_ops(self.op_types)

    def describe(self) -> dict[str, Any]:
        """The run, as `results.json` records it."""

        def entry(place: Place | Missing) -> dict[str, Any]:
            if isinstance(place, Missing):
                return {"available": False, "named": self.named, "reason": place.reason}
            return {"available": True, "named": self.named, "versions": versions_of(place)}

        places = {place.label: entry(place) for place in self.places}
        run = {"seed": self.seed, "level": self.level, "places": places}
        if self.shard:
            run["shard"] = {"index": self.shard[0], "count": self.shard[1], "run": self._selection}
        return run

    def leaves_out(self, cls: type[OpTest]) -> bool:
        """Whether `--op-type` names only other ops. A misspelt op stays, to be reported."""
        op = getattr(cls, "op_type", None)
        name = op.name if isinstance(op, Op) else op
        known = isinstance(op, Op) or (isinstance(op, str) and op in every_op())
        return known and bool(self.op_types) and name not in self.op_types

    def targets(self, cls: type[OpTest], test: str) -> list[Target]:
        """The places and dtypes on which one test of a class runs."""
        plan = self._plans.setdefault(cls, Plan(cls))
        built_in = plan.built_in(test)
        if self.leaves_out(cls) or (built_in and not plan.uses_built_in):
            return []
        try:
            dtypes = plan.dtypes
        except UsageError as error:
            repeated = built_in and test != "test_output"
            return [] if repeated else [Target(error=f"{cls.__name__}: {error}")]
        inputs_tell = plan.hand_written and cls.dtypes is None  # once the test runs
        if self.dtypes and not inputs_tell:
            dtypes = [dtype for dtype in dtypes if dtype in self.dtypes]
        places = [p for p in self.places if self.named or isinstance(p, Place)]
        if built_in and test == "test_invalid":
            places = [p for p in places if isinstance(p, Place) and p.refuses_invalid]
        op, dtypes = plan.op.name if plan.op else "", plan.applicable(test, dtypes, self.level)
        return [Target(place, dtype, op) for dtype in dtypes for place in places]
