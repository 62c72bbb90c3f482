"""`opharness tune`: proposing tolerances, and checking the entries that exist."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from opharness.config import FILE_NAME, Config, find_config
from opharness.declare import Op
from opharness.dtypes import DTYPES, FLOATS
from opharness.errors import UsageError
from opharness.place import Place
from opharness.places import parse_spec, registered
from opharness.results import FAILURES, Key, replay_line
from opharness.rules import Override, Rule, matching
from opharness.tolerance import TABLE, TERMS, Layer
from opharness.tuning.entries import write_entries
from opharness.tuning.measure import survey
from opharness.tuning.pool import Pool, Task, checked
from opharness.tuning.propose import ABOVE_FLOOR, Proposal, propose

FRESH = 3
"""The seeds that confirm a tolerance. If one fails, it is doubled and gets so many more."""
ROUNDS = 4
FAR_LOOSER = 8
AT_ONCE = 16
"""The checks whose samples are held in memory together."""


def keys_of(place: Place, ops: Sequence[Op], dtypes: Sequence[str]) -> Iterator[Key]:
    """The checks that may have something to run on the place."""
    for op in ops:
        for dtype in (d for d in op.dtypes if d in dtypes and d in place.dtypes):
            composite = op.decomposition and dtype in FLOATS
            wanted = {
                "output": place.find_kernel(op.name, dtype),
                "grad": op.wrt and place.find_kernel(f"{op.name}_grad", dtype),
                "fw_comp": composite,
                "rev_comp": composite and op.wrt,
            }
            yield from (Key(op.name, c, place.label, dtype) for c in wanted if wanted[c])


@dataclass(frozen=True)
class Tuner:
    place: Place
    config: Config
    pool: Pool
    seeds: int

    def _reset(self, key: Key) -> dict[str, float]:
        """The table's terms, if entries have changed them: errors are measured against it."""
        rules = matching([*self.place.overrides, *self.config.overrides], key)
        table = TABLE[DTYPES[key.dtype]]
        changed = {term for rule in rules for term in ("ntol", *rule.layer.terms)}
        return {term: getattr(table, term) for term in TERMS if term in changed}

    def _passing(self, layers: dict[Key, Layer], seeds: range) -> list[Key]:
        tasks = [Task(key, seed, (layer,)) for key, layer in layers.items() for seed in seeds]
        results = self.pool.map(checked, tasks)
        return [key for key, own in results.items() if all(r.status not in FAILURES for r in own)]

    def _proposals(self, keys: Sequence[Key]) -> dict[Key, Proposal | str]:
        found: dict[Key, Proposal | str] = {}
        for start in range(0, len(keys), AT_ONCE):
            part = keys[start : start + AT_ONCE]
            tasks = [Task(key, seed) for key in part for seed in range(self.seeds)]
            for key, surveys in self.pool.map(survey, tasks).items():
                if any(one.samples or one.broken for one in surveys):
                    found[key] = propose(surveys, tighten=self.pool.level != "quick")
        return found

    def _confirmed(self, found: dict[Key, Proposal | str]) -> dict[Key, Proposal | str]:
        pending = {key: p for key, p in found.items() if isinstance(p, Proposal) and not p.exact}
        found = found | dict.fromkeys(
            pending, "no tolerance below a gross fault held on fresh seeds"
        )
        for start in range(self.seeds, self.seeds + ROUNDS * FRESH, FRESH):
            layers = {k: Layer("tuning", self._reset(k) | p.terms) for k, p in pending.items()}
            found |= {k: pending.pop(k) for k in self._passing(layers, range(start, start + FRESH))}
            pending = {key: p.doubled() for key, p in pending.items() if p.doubled().fits}
        return found

    def _failing_case(self, key: Key) -> str:
        table = Layer("tuning", self._reset(key))
        for seed in range(self.seeds + FRESH):
            task = Task(key, seed, (table,), explain=True)
            for result in self.pool.map(checked, [task]).get(key, ()):
                if result.status in FAILURES:
                    return result.message + replay_line(result, self.place)
        return self.pool.deaths.get(key, "")

    def tune(self, keys: Sequence[Key], write: bool) -> int:
        entries: dict[Key, dict[str, float | str]] = {}
        found = self._confirmed(self._proposals(keys))
        found |= dict.fromkeys(sorted(self.pool.deaths), "a case crashes or hangs")
        if not found:
            raise UsageError(f"{self.place.label} ran no case of these ops and dtypes")
        for key, proposal in found.items():
            if isinstance(proposal, str):
                print(f"{key}: REFUSED as a bug: {proposal}\n{self._failing_case(key)}")
            elif proposal.exact:
                print(f"{key}: exact")
            else:
                reason = (
                    f"tuned: {self.seeds} seeds at level {self.pool.level} need {proposal.term}="
                    f"{proposal.floor:.3g}, a gross fault {proposal.ceiling:.3g};"
                    f" margin at least {ABOVE_FLOOR}x; held on {FRESH} fresh seeds"
                )
                entries[key] = {**self._reset(key), **proposal.terms, "reason": reason}
                print(f"{key}: {proposal.term} = {proposal.value:g}  ({reason})")
        if write and entries:
            write_entries(path := find_config(Path.cwd()) or Path(FILE_NAME), entries)
            print(f"wrote {len(entries)} entries to {path}")
        return int(any(isinstance(proposal, str) for proposal in found.values()))

    def check_entries(self, every: Sequence[Key], chosen: Sequence[Key]) -> int:
        """Fail on entries that match none of `every`, or are far looser than `chosen` need."""
        flaws = [f"{rule.name} matches nothing" for rule in self._idle(every)]
        governed: dict[Override, list[Key]] = {}
        for key in chosen:
            for entry in matching(self.config.overrides, key)[-1:]:
                governed.setdefault(entry, []).append(key)
        for entry, keys in governed.items():
            layers = {key: _tighter(entry, key) for key in keys}
            loosens = any(layer.terms != entry.layer.terms for layer in layers.values())
            if loosens and len(self._passing(layers, range(FRESH))) == len(keys):
                flaws.append(f"{entry.name} is far looser than needed: tune it again, or remove it")
        flaws += self.pool.deaths.values()
        print("\n".join(flaws) or f"the entries for {self.place.label} are in order")
        return int(bool(flaws))

    def _idle(self, keys: Sequence[Key]) -> Iterator[Rule]:
        """An entry for another place, or for other options, is for that place's run to judge."""
        keys = [*keys, *(k._replace(check=c) for k in keys for c in ("compiled", "invalid"))]
        for rule in (*self.config.overrides, *self.config.known_failures):
            name = parse_spec(rule.place)[0] if rule.place else self.place.name
            here = rule.is_for(self.place.label)
            known = name in registered() or name == parse_spec(self.place.label)[0]
            if (here or not known) and not any(map(rule.matches, keys)):
                yield rule


def _tighter(entry: Override, key: Key) -> Layer:
    """The entry, with each term that is far above the table's cut by that factor."""
    table = TABLE[DTYPES[key.dtype]]
    terms = {
        term: value / FAR_LOOSER if value > FAR_LOOSER / 2 * getattr(table, term) else value
        for term, value in entry.layer.terms.items()
    }
    return Layer("tuning", terms)
