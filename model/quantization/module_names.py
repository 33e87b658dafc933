"""The lists of modules in a quantization config, in each format's own way of matching them."""

import fnmatch
import functools
import itertools
import re
from collections.abc import Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class ModuleNames:
    """A set of modules, given by whole parts of their paths and by regular expressions that match from the start."""

    parts: frozenset[str] = frozenset()
    patterns: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        for pattern in self.patterns:
            try:
                _compiled(pattern)
            except re.error as error:
                raise ValueError(f"the pattern {pattern!r} is not valid: {error}") from None

    @classmethod
    def of(cls, names: Iterable[str]) -> "ModuleNames":
        """Reads names, which are regular expressions after "re:", and shell globs if they have a star."""
        parts = set()
        patterns = []
        for name in names:
            if name.startswith("re:"):
                patterns.append(name.removeprefix("re:"))
            elif "*" in name:
                patterns += [fnmatch.translate(name), fnmatch.translate(f"{name}.*")]
            else:
                parts.add(name)
        return cls(frozenset(parts), tuple(patterns))

    def __contains__(self, module: str) -> bool:
        # A list may name each of thousands of experts, so it is not searched.
        path = module.split(".")
        runs = (".".join(path[start:stop]) for start, stop in itertools.combinations(range(len(path) + 1), 2))
        return not self.parts.isdisjoint(runs) or any(_compiled(pattern).match(module) for pattern in self.patterns)


# re's own cache holds only 512.
_compiled = functools.cache(re.compile)
