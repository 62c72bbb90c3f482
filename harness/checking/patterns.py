"""Short patterns for the ids of the cases that failed, as a known failure would name them."""

import glob
import re
from collections import Counter
from collections.abc import Collection

_TRAIT = re.compile(
    r"\+\w+(?=[/+])|(?<=[/,])[\w.]+:\w+(?=[/,])|(?<=[/,])\w+=[^/,()]+[/,]|/[a-z_]+/"
)
"""A special value, a layout, a scalar attribute or a value family."""


def patterns(failed: Collection[str], passed: Collection[str]) -> list[str]:
    """Traits that fail at least nine times in ten, and then the remaining ids themselves."""
    if len(failed) >= 9 * len(passed) and len(failed) > 2:
        return ["*"]
    failing = Counter(trait for name in failed for trait in set(_TRAIT.findall(name)))
    found, left = [], list(failed)
    for trait, count in sorted(failing.items(), key=lambda item: (-item[1], item[0])):
        needed = sum(trait in name for name in left) > 2
        if needed and count >= 9 * sum(trait in name for name in passed):
            found.append(f"*{glob.escape(trait)}*")
            left = [name for name in left if trait not in name]
    return found + left
