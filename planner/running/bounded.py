"""A cache that is read at the speed of a plain dict."""

import threading
from collections import deque
from collections.abc import Hashable
from typing import TypeVar

Value = TypeVar("Value")


class Bounded(dict[Hashable, Value]):
    """The oldest entry goes first, and the newest stays whatever its weight. Write only through `put`."""

    def __init__(self, most: int, heaviest: float = float("inf")) -> None:
        super().__init__()
        self._most, self._room = most, heaviest
        self._ages: deque[tuple[Hashable, int]] = deque()
        self._lock = threading.Lock()

    def clear(self) -> None:
        with self._lock:
            super().clear()
            self._room += sum(weight for _, weight in self._ages)
            self._ages.clear()

    def put(self, key: Hashable, value: Value, weight: int = 1) -> Value:
        """Returns what the key now holds, as another thread may have come first."""
        with self._lock:
            count = len(self)
            held = self.setdefault(key, value)  # Hashing a key again would take longer than all the rest.
            if len(self) > count:
                self._ages.append((key, weight))
                self._room -= weight
                while len(self._ages) > self._most or (self._room < 0 and len(self._ages) > 1):
                    oldest, freed = self._ages.popleft()
                    self.pop(oldest, None)
                    self._room += freed
            return held
