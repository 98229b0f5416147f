"""Guesses at the next tokens, taken from the sequence's own text. A step checks several for little more than one."""

import numpy as np
from numpy.typing import NDArray

SHORTEST_MATCH = 3
LONGEST_MATCH = 12


class Drafter:
    """Proposes what followed the last time that the text ended like this. Misses make it ask for longer matches."""

    def __init__(self) -> None:
        self._needed = SHORTEST_MATCH + 1

    def propose(self, tokens: NDArray[np.int32]) -> list[int]:
        ends, matched = (tokens[:-1] == tokens[-1]).nonzero()[0], 1
        while len(ends) and matched < LONGEST_MATCH:
            longer = ends[(ends >= matched) & (tokens[np.maximum(ends - matched, 0)] == tokens[-1 - matched])]
            if not len(longer):
                break
            ends, matched = longer, matched + 1
        if not len(ends) or matched < self._needed:
            return []
        count = 7 if matched >= self._needed + 4 else 3  # with the newest token, whole tiles of four
        draft: list[int] = tokens[ends[-1] + 1 :][:count].tolist()
        return draft

    def learn(self, accepted: int) -> None:
        change = {0: 1, 1: 0}.get(accepted, -1)
        self._needed = min(max(self._needed + change, SHORTEST_MATCH), LONGEST_MATCH)
