"""Splitting a run into shards, evenly and in the same way on every machine."""

import hashlib
import re
from collections.abc import Sequence

from opharness.errors import UsageError


def parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"\s*(\d+)\s*/\s*(\d+)\s*", text)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"--op-shard takes i/n, with i from 1 to n, not {text!r}")
    return int(match[1]), int(match[2])


def digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:16]


def members(groups: Sequence[str], index: int, count: int) -> set[int]:
    """The positions of a shard's items. Groups are shuffled, and mostly stay together."""
    order = sorted(range(len(groups)), key=lambda i: digest(groups[i]))
    return set(order[len(order) * (index - 1) // count : len(order) * index // count])
