"""The source of every random decision. A program is a function of its seed and of the decisions that are overridden.

Each decision has a name, and its natural value depends on nothing but the seed and that name. So changing one leaves
the others alone, and since every generator lists its simplest option first, a program shrinks by lowering decisions.
Whatever comes out is still free of races and of undefined values.
"""

import hashlib
from collections import Counter
from contextlib import contextmanager


class Choices:
    def __init__(self, seed, overrides=None):
        self.seed, self.overrides = seed, overrides or {}
        self.made = {}
        self._path = ""
        self._uses = Counter()

    def _name(self, label):
        name = f"{self._path}/{label}"
        self._uses[name] += 1
        return f"{name}{self._uses[name]}"

    def _hash(self, text):
        return int.from_bytes(hashlib.blake2b(f"{self.seed}{text}".encode(), digest_size=8).digest(), "little")

    def _decide(self, label, natural, count):
        name = self._name(label)
        self.made[name] = min(self.overrides.get(name, natural(self._hash(name))), count - 1)
        return self.made[name]

    def between(self, label, low, high):
        return low + self._decide(label, lambda number: number % (high - low + 1), high - low + 1)

    def pick(self, label, options):
        return options[self.between(label, 0, len(options) - 1)]

    def chance(self, label, probability):
        return bool(self._decide(label, lambda number: int(number < probability * 2**64), 2))

    def favourite(self, label, items):
        """One of some items with an `origin`. Removing any of the others does not change which."""
        name = self._name(label)
        return min(items, key=lambda item: self._hash(name + item.origin))

    def unique(self):
        return self._name("#")

    def noise(self):
        return self._hash(self.unique()) % 1000

    @contextmanager
    def scope(self, label):
        outer, self._path = self._path, self._name(label)
        try:
            yield
        finally:
            self._path = outer
