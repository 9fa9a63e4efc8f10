"""Indices that a right kernel may choose in several ways: those of values that tie, or nearly do.

Each index that an argsort or an argmax gives has a label, which follows it to the outputs. There the labels
tell what the kernel chose for each place. A second run of the reference makes the same choices where they are
right, so that all that is gathered by them is judged too.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

# A label is this times the number of the call, plus the place. It is negated where unequal keys may swap.
_CALL = 1 << 40


class Choices(NamedTuple):
    labels: np.ndarray = np.empty(0, np.int64)  # ascending
    indices: np.ndarray = np.empty(0, np.int64)
    is_trusting: bool = False  # take all other ties as the reference breaks them, to see where labels go


@dataclass
class Ties:
    """In one run of a reference."""

    choices: Choices = field(default_factory=Choices)
    orders: list[np.ndarray] = field(default_factory=list)  # that each call has given
    are_unseen: bool = False  # whether equal inputs were sorted with none of the kernel's choices to follow

    def broken(
        self, order: np.ndarray, keys: np.ndarray, low: np.ndarray, high: np.ndarray, is_exact: bool
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The order with the kernel's choices, where it is still unknown, and its labels.

        All are matrices. `order` sorts each row of `keys`, which lie from `low` to `high`.
        """
        start, overlaps = (len(self.orders) + 1) * _CALL, np.zeros_like(order[:, 1:], bool)
        keys, own_low, own_high = (np.take_along_axis(x, order, 1) for x in (keys, low, high))
        if not is_exact:
            lowest_after = np.minimum.accumulate(own_low[:, ::-1], 1)[:, ::-1][:, 1:]
            overlaps = np.maximum.accumulate(own_high, 1)[:, :-1] >= lowest_after
        may_swap = _either_side(overlaps & (keys[:, :-1] != keys[:, 1:]))
        labels = np.arange(start, start + order.size).reshape(order.shape) * np.where(may_swap, -1, 1)
        unknown = _either_side(overlaps) & (not self.choices.is_trusting)
        own = slice(*np.searchsorted(self.choices.labels, [start, start + order.size]))
        if (places := self.choices.labels[own] - start).size:
            order = _with_choices(order, low, high, places, self.choices.indices[own])
            unknown.flat[places] = False
        elif is_exact:
            self.are_unseen |= bool((keys[:, :-1] == keys[:, 1:]).any())
        self.orders.append(order.copy())
        return order, unknown, labels

    def choices_in(self, outputs: Sequence[tuple[np.ndarray, np.ndarray, np.ndarray]]) -> Choices:
        """From each output's labels and values in this run, and the kernel's values."""
        columns = zip(*outputs, strict=True)
        labels, own, got = (np.concatenate([x.ravel().astype(np.int64) for x in each]) for each in columns)
        labels, first = np.unique(np.abs(labels), return_index=True)
        labels, first = labels[labels > 0], first[labels > 0]
        calls, places = np.divmod(labels, _CALL)
        starts = np.cumsum([0, *(order.size for order in self.orders)])
        indices = np.concatenate([order.ravel() for order in self.orders])[starts[calls - 1] + places]
        return Choices(labels, indices + (got - own)[first])  # an offset that both have added cancels


def _either_side(gaps: np.ndarray) -> np.ndarray:
    """From a truth for each gap between neighbours to one for each element."""
    padded = np.pad(gaps, ((0, 0), (1, 1)))
    return padded[:, :-1] | padded[:, 1:]


def _with_choices(
    order: np.ndarray, low: np.ndarray, high: np.ndarray, places: np.ndarray, indices: np.ndarray
) -> np.ndarray:
    """A wrong choice is not followed, so it then differs from the reference's."""
    length = order.shape[1]
    rows, ranks = np.divmod(places, length)
    least, most = np.sort(low)[rows, ranks], np.sort(high)[rows, ranks]

    def are_right(chosen: np.ndarray) -> np.ndarray:
        """In range, not repeated, and with a key that may have that rank."""
        inside = np.clip(chosen, 0, length - 1)
        fits = (inside == chosen) & (high[rows, inside] >= least) & (low[rows, inside] <= most)
        is_first = np.zeros(len(chosen), bool)
        is_first[np.unique(np.where(fits, rows * length + inside, -1), return_index=True)[1]] = True
        return fits & is_first

    def by_row(right: np.ndarray) -> np.ndarray:
        return np.bincount(rows, right)[rows]

    # The op may leave their order free, or have sorted them since.
    own_ranks = np.argsort(order, 1)[rows, np.clip(indices, 0, length - 1)]
    in_order = indices[np.lexsort((own_ranks, rows))]
    indices = np.where(by_row(are_right(in_order)) > by_row(are_right(indices)), in_order, indices)
    right = are_right(indices)
    rows, ranks, indices = rows[right], ranks[right], indices[right]

    result, is_used = np.full_like(order, -1), np.zeros(order.shape, bool)
    result[rows, ranks], is_used[rows, indices] = indices, True
    result[result < 0] = order[~np.take_along_axis(is_used, order, 1)]
    return result
