"""Byte-pair merging of many words at once, on arrays.

A symbol is a token's id, or the vocabulary's size plus a code point for a character that has no token. The table
takes 16 bytes a merge, where hash maps of strings take over ten times that for the largest vocabularies.
"""

from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np

_NEVER = np.iinfo(np.int32).max
_CELLS = 1 << 17  # symbols that are merged together
_STRIDE, _OVERLAP = 224, 32  # of the windows in which a long word is merged
_WINDOW = _STRIDE + _OVERLAP
_STRETCH = 16 * _STRIDE

Merged = tuple[list[int], list[int]]  # symbols, and the offset of each in its word


class Merger:
    def __init__(self, size: int, characters: dict[str, int], merges: Iterable[tuple[int, int, int, int]]) -> None:
        """`merges` are (left, right, result, rank). The lowest rank merges first, and of equals the leftmost."""
        self._size = size
        points = sorted((ord(character), token) for character, token in characters.items())
        self._points, self._point_tokens = np.array([*points, (_NEVER, 0)], np.int64).T.copy()
        flat = array("i")
        for merge in merges:
            flat.extend(merge)
        flat.extend((_NEVER, _NEVER, 0, _NEVER))  # sorts last, so that every search lands on an entry
        table = np.frombuffer(flat, np.int32).reshape(-1, 4)
        pairs = table[:, 0].astype(np.int64) << 32 | table[:, 1]
        order = np.argsort(pairs, kind="stable")
        self._pairs, self._results, self._ranks = pairs[order], table[order, 2], table[order, 3]

    def merge(self, words: Iterable[str]) -> dict[str, list[int]]:
        """The symbols of each of these words, none of which is empty."""
        words = list(words)
        known: dict[str, Merged] = {}
        self._learn({w[at : at + _WINDOW] for w in words for at in range(0, max(len(w) - _OVERLAP, 1), _STRIDE)}, known)
        merged = {word: known[word][0] for word in words if len(word) <= _WINDOW}
        long = [word for word in words if len(word) > _WINDOW]
        # A join asks for one window at a time, and one row costs nearly as much as a hundred. So the stretches of a
        # very long word are joined first, side by side, only to learn the windows that the whole will ask for.
        stretches = {w[at : at + 2 * _STRETCH] for w in long for at in range(0, len(w) - _STRETCH, _STRETCH)}
        for joins in (
            [self._join_windows(stretch, known, {}) for stretch in stretches],
            [self._join_windows(word, known, merged) for word in long],
        ):
            while waiting := {join: window for join in joins if (window := next(join, None))}:
                self._learn(set(waiting.values()), known)
                joins = list(waiting)
        return merged

    def _learn(self, windows: set[str], known: dict[str, Merged]) -> None:
        waiting = sorted(windows, key=len)
        while waiting:  # longest first, with windows of a similar length
            width = len(waiting[-1])
            first = max(len(waiting) - _CELLS // width - 1, 0)
            if (len(waiting) - first) * width > _CELLS // 16:
                first = max(first, bisect_left(waiting, width // 2, key=len))
            known.update(zip(waiting[first:], self._merge_rows(waiting[first:])))
            del waiting[first:]

    def _join_windows(self, word: str, known: dict[str, Merged], merged: dict[str, list[int]]) -> Iterator[str]:
        """Join overlapping windows at a token that both have in the same place. Yields those that are not yet known.

        This is exact: a sequence is the merge of its text if every two neighbours in it are the merge of theirs, and
        here every two neighbours come from one window.
        """
        symbols, offsets = map(list, known[word[:_WINDOW]])
        reached, back = _WINDOW, 0
        while reached < len(word):
            if back == 0:
                start = (reached - _OVERLAP) // _STRIDE * _STRIDE
                end = start + _WINDOW
            else:  # the window was out of step, as in a run of one character: start at one of our own tokens
                start, end = offsets[max(len(offsets) - back, 0)], reached + _WINDOW
            window = word[start:end]
            if window not in known:
                yield window
            new_symbols, new_offsets = known[window]
            back = 2 * back + 2
            for new, offset in enumerate(new_offsets):
                old = bisect_left(offsets, start + offset)
                if old == len(offsets):
                    break
                if start == 0 or (offsets[old] == start + offset and symbols[old] == new_symbols[new]):
                    symbols[old:], offsets[old:] = new_symbols[new:], [start + at for at in new_offsets[new:]]
                    reached, back = end, 0
                    break
        merged[word] = symbols

    def _look_up(self, left: np.ndarray, right: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rank and the result of each pair. A symbol of -1 merges with nothing."""
        pairs = left << 32 | right
        at = self._pairs.searchsorted(pairs)
        return np.where(self._pairs[at] == pairs, self._ranks[at], _NEVER), self._results[at]

    def _merge_rows(self, words: Sequence[str]) -> list[Merged]:
        """Each word is a row of linked cells between two empty ones. A round makes the best merge of every row."""
        lengths = np.array([len(word) for word in words])
        width = int(lengths.max()) + 2
        points = np.frombuffer("".join(words).encode("utf-32-le"), "<u4").astype(np.int64)
        at = self._points.searchsorted(points)
        cells = np.arange(len(points)) + np.repeat(
            np.arange(len(words)) * width + 1 - lengths.cumsum() + lengths, lengths
        )
        symbols = np.full(len(words) * width, -1)
        symbols[cells] = np.where(self._points[at] == points, self._point_tokens[at], self._size + points)
        before, after = np.arange(-1, len(symbols) - 1), np.arange(1, len(symbols) + 1)
        ranks, results = np.full(len(symbols), _NEVER, np.int32), np.zeros(len(symbols), np.int32)  # with the next cell
        rows, changed = np.arange(len(words)), cells
        while len(changed):
            ranks[changed], results[changed] = self._look_up(symbols[changed], symbols[after[changed]])
            left = rows * width + ranks.reshape(-1, width)[rows].argmin(axis=1)
            merging = ranks[left] != _NEVER
            rows, left = rows[merging], left[merging]
            right = after[left]
            symbols[left], symbols[right], ranks[right] = results[left], -1, _NEVER
            after[left] = after[right]
            before[after[left]] = left
            changed = np.concatenate((before[left], left))
        kept = np.flatnonzero(symbols >= 0)
        ends = kept.searchsorted(np.arange(len(words) + 1) * width).tolist()
        merged, offsets = symbols[kept].tolist(), (kept % width - 1).tolist()
        return [(merged[start:end], offsets[start:end]) for start, end in pairwise(ends)]
