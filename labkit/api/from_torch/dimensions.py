"""Which axes of a reference's inputs are tied and which are fixed, found by changing their sizes."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import chain, combinations, count, islice, product, takewhile
from math import gcd
from typing import Any

from labkit import dtypes
from labkit.api.from_torch.probe import Probe
from labkit.api.from_torch.reference import Ran
from labkit.api.from_torch.strides import is_refused_view
from labkit.layout import Shape
from labkit.spec.dimensions import Dim, names_of, sizes_of

Axis = tuple[int, int]  # an operand's position, and the axis of it

FOUND = "_found"  # starts a name that is not the user's, until all are known
_NAMES = ("n", "m", "k", "p", "q", "r", "s", "t", "u", "v")
_FURTHER = 8  # times a small size, which is past the other small sizes
_PRIMES = (3, 5, 7, 11, 13, 17, 19, 23, 29, 31, 37)  # as sizes, since they divide by nothing
_TILE = 128  # of which a size often has to be a multiple
_SMALL = 1 << 21  # elements in the inputs of a call
_MOST_TRIES = 200  # of one search


def shrunk(example: Probe, kept: Collection[str] = ()) -> Probe:
    """The cheapest call that the reference takes, with some of the sizes made small. Their order stays."""
    names = sorted((name for name in example.sizes if name not in kept), key=example.sizes.__getitem__)
    inner = names_of((x.dims or ())[-1:] for x in example.operands)
    probes = []
    for choose in (
        lambda i, n: (_PRIMES[i], n),
        lambda i, n: (_PRIMES[i + 5], n),
        lambda i, n: (_PRIMES[i], _TILE * _PRIMES[i]),
    ):
        own = [example.sizes[name] for name in names]
        choices = [sorted({min(n, size) for size in choose(i % 6, n)}) for i, n in enumerate(own)]
        probes += [
            example.at(dict(zip(names, each, strict=True))) for each in islice(product(*choices), 1024)
        ]

    def cost(probe: Probe) -> int:
        """Where a product of two sizes must be a multiple, it is the rows that are cut into groups."""
        is_outer_kept = any(probe.sizes[name] > _PRIMES[-1] for name in names if name not in inner)
        return probe.elements * (1024 if is_outer_kept else 1)

    distinct = {tuple(probe.sizes.values()): probe for probe in probes}.values()
    cheapest = sorted(distinct, key=cost)[:_MOST_TRIES]
    small = list(takewhile(lambda probe: probe.elements <= _SMALL, cheapest))
    in_turn = chain(small, _in_proportion(example, names), cheapest[len(small) :])
    if found := next((probe for probe in in_turn if probe.attempt()), None):
        return found
    try:
        example.run()  # raises in the reference's own words
    except RuntimeError as error:
        if is_refused_view(error):
            error.add_note("labkit runs a reference on dense tensors, whatever the examples' strides.")
        raise
    return example


def _in_proportion(example: Probe, names: Sequence[str]) -> Iterator[Probe]:
    """Small calls in which a size stays the same multiple of another, as a matrix's is of its scales'."""
    sizes = example.sizes
    primes = {name: min(sizes[name], _PRIMES[i % 6]) for i, name in enumerate(names)}

    def axes(name: str) -> set[int]:
        return {axis for x in example.operands for axis, dim in enumerate(x.dims or ()) if name in dim.names}

    def choices(name: str) -> set[int]:
        alike = (other for other in names if other == name or axes(other) & axes(name))
        divisors = (other for other in alike if sizes[name] % sizes[other] == 0)
        return {sizes[name] // sizes[other] * primes[other] for other in divisors}

    combined = islice(product(*(sorted(choices(name)) for name in names)), 1024)
    probes = [example.at(dict(zip(names, each, strict=True))) for each in combined]
    cheapest = sorted(probes, key=lambda probe: probe.elements)[:_MOST_TRIES]
    yield from (probe for probe in cheapest if probe.elements <= _SMALL)


def tied(example: Probe, declared: Collection[Axis], kept: Collection[str]) -> "DimensionSearch":
    """`example` has one name for all the axes of one size, but for those that the user has `declared`."""
    small = shrunk(example, kept)
    search = DimensionSearch(small)
    search.grow_batch()
    # What is fixed must be so at the example's size, and not at another that happens to work.
    changed = [name for name in search.split(declared) if small.sizes.get(name) != example.sizes.get(name)]
    if changed and not _describes(search.probe, example):
        return tied(example, declared, [*kept, *changed])
    search.cover()
    search.rejoin(example.shapes)
    return search


def _describes(probe: Probe, example: Probe) -> bool:
    """Whether the example's shapes fit its dimensions."""
    shown = zip(probe.operands, example.shapes, strict=True)
    try:
        sizes_of((x.name, x.dims or (), shape) for x, shape in shown)
    except ValueError:
        return False
    return True


class SizeSearch:
    """The reference takes `probe` throughout."""

    def __init__(self, probe: Probe) -> None:
        self.probe = probe
        self._form = _form(probe.run())

    def takes(self, probe: Probe) -> bool:
        ran = min(probe.sizes.values(), default=1) > 0 and probe.attempt()
        return bool(ran and _form(ran) == self._form)


class DimensionSearch(SizeSearch):
    def __init__(self, probe: Probe) -> None:
        super().__init__(probe)
        self.rejoined: list[tuple[Axis, Axis]] = []
        self._fresh = (f"{FOUND}_{i}" for i in count())

    def grow_batch(self) -> None:
        """Examples with a batch of one. It changes in all at once, as any one of them would be broadcast."""
        rank = max(map(len, self.probe.shapes))
        axes = [axis for name in self._found() for axis in self._axes(name) if self.probe.sizes[name] == 1]
        batch = [(i, axis) for i, axis in axes if axis == 0 and len(self.probe.shapes[i]) == rank]
        self.probe = self._with(dict.fromkeys(axes, "1"))
        name = next(self._fresh)
        if batch and self.takes(grown := self._with(dict.fromkeys(batch, name)).at({name: 3})):
            self.probe = grown

    def split(self, declared: Collection[Axis]) -> list[str]:
        """Each group of axes that can change alone gets a name. Returns the names that had other axes too.

        The `declared` axes keep the user's.
        """
        stuck = []
        for name in [name for name in self.probe.sizes if self._axes(name)]:
            rest = [axis for axis in self._axes(name) if axis not in declared]
            size = self.probe.sizes[name]
            freed: list[Axis] = []
            for axes in islice(_subsets(rest), _MOST_TRIES):
                if set(axes) <= set(rest) and self._free(axes, size):
                    rest = [axis for axis in rest if axis not in axes]
                    freed += axes
            # An axis that may be longer than it need be seems free, and the one that it follows fixed.
            if rest and any(
                self._free([*rest, *more], size) for more in islice(_subsets(freed), _MOST_TRIES)
            ):
                rest = []
            stuck += [name] if rest and name.startswith(FOUND) else []
        for names in (names for size in range(2, len(stuck) + 1) for names in combinations(stuck, size)):
            if all(map(self._axes, names)):
                self._relate(names)
        for name in filter(self._axes, stuck):
            self._divide_by(name)
        self.probe = self._with({x: str(self.probe.sizes[name]) for name in stuck for x in self._axes(name)})
        return stuck

    def _free(self, axes: Sequence[Axis], size: int) -> bool:
        name = next(self._fresh)
        apart = self._with(dict.fromkeys(axes, name))
        for sizes in ((5, 7), (2 * size, 3 * size), (size - 1, size - 2)):
            if all(n > 1 and self.takes(apart.at({name: n})) for n in sizes):
                self.probe = apart.at({name: min(size, sizes[1]) if size > 16 else size})
                return True
        return False

    def _relate(self, names: Sequence[str]) -> None:
        """Sizes that only change together: as multiples of one, or a constant apart."""
        sizes, new = [self.probe.sizes[name] for name in names], next(self._fresh)
        unit, least = gcd(*sizes), min(sizes)
        as_multiples = [f"{size // unit}*{new}".removeprefix("1*") for size in sizes]
        as_sums = [f"{new}+{size - least}".removesuffix("+0") for size in sizes]
        for dims, size, others in (
            (as_multiples, unit, (2 * unit, 3 * unit)),
            (as_sums, least, (least + 1, least + 2)),
        ):
            related = self._with(
                {x: dim for name, dim in zip(names, dims, strict=True) for x in self._axes(name)}
            )
            if all(self.takes(related.at({new: n})) for n in others):
                self.probe = related.at({new: size})
                return

    def _divide_by(self, name: str) -> None:
        """A size that must divide another, as the heads of the keys do those of the queries."""
        size = self.probe.sizes[name]
        for other in (other for other in self._found() if other != name and self._axes(other)):
            groups, rest = divmod(self.probe.sizes[other], size)
            new = next(self._fresh)
            dims = dict.fromkeys(self._axes(name), new) | dict.fromkeys(self._axes(other), f"{new}*{other}")
            divided = self._with(dims).at({new: size, other: groups})
            if not rest and all(self.takes(divided.at({new: n})) for n in (size, 3, 5)):
                self.probe = divided
                return

    def cover(self) -> None:
        """A size may have to reach another, as a table that is cut to a sequence's length does."""
        for name in list(self.probe.sizes):
            size = self.probe.sizes.get(name)
            if size is None or self.takes(self.probe.at({name: _FURTHER * size})):
                continue
            others = [other for other in self._found() if other != name and self._axes(other)]
            for reaching in chain(combinations(others, 1), combinations(others, 2)):
                if self._reach(name, reaching):
                    break

    def _reach(self, name: str, reaching: Sequence[str]) -> bool:
        """One that is equal in the examples is tied to it. Another becomes that size and some more."""
        size = self.probe.sizes[name]
        dims = {other: name if self.probe.sizes[other] == size else f"{name}+{other}" for other in reaching}
        longer = self._with({axis: dims[other] for other in reaching for axis in self._axes(other)})
        if is_taken := all(self.takes(longer.at({name: n * size})) for n in (1, _FURTHER)):
            self.probe = longer
        return is_taken

    def rejoin(self, examples: Sequence[Shape]) -> None:
        """Inputs that are alike in the examples stay so, as the q and k of attention are meant to.

        That is not so for a square, nor for two sizes of one result, which a kernel may well mix up.
        """
        floats = [i for i, dtype in enumerate(self.probe.reference.dtypes) if dtype in dtypes.FLOATS]
        for i, j in combinations(floats, 2):
            for axis in range(len(examples[i])) if len(examples[i]) == len(examples[j]) > 1 else ():
                first, second = (self._name_of((each, axis)) for each in (i, j))
                if examples[i][axis] != examples[j][axis] or first == second or not (first and second):
                    continue
                holders = [
                    {k for k, x in enumerate(self.probe.operands) if name in names_of([x.dims])}
                    for name in (first, second)
                ]
                if holders[0] & holders[1] or self._results_with(first) & self._results_with(second):
                    continue
                joined = renamed(self.probe, {second: first}).at({first: self.probe.sizes[first]})
                if self.takes(joined):
                    self.probe = joined
                    self.rejoined.append(((i, axis), (j, axis)))

    def _name_of(self, axis: Axis) -> str:
        """If it has one of its own, which the user has not given."""
        return next((name for name in self._found() if axis in self._axes(name)), "")

    def _results_with(self, name: str) -> set[int]:
        usual, larger = self.probe.run(), self.probe.at({name: 2 * self.probe.sizes[name]}).attempt()
        pairs = enumerate(zip(usual.results, larger.results if larger else (), strict=False))
        return {number for number, (x, y) in pairs if x.shape != y.shape}

    def _found(self) -> list[str]:
        return [name for name in self.probe.sizes if name.startswith(FOUND)]

    def _axes(self, name: str) -> list[Axis]:
        dims = (x.dims or () for x in self.probe.operands)
        return [(i, axis) for i, own in enumerate(dims) for axis, dim in enumerate(own) if dim.text == name]

    def _with(self, changed: Mapping[Axis, str]) -> Probe:
        operands = [
            x._replace(
                dims=tuple(Dim(changed.get((i, axis), dim.text)) for axis, dim in enumerate(x.dims or ()))
            )
            for i, x in enumerate(self.probe.operands)
        ]
        # The end of some offsets goes with the first axis of that size.
        ends = {name: changed.get(axes[0], name) for name in self._found() if (axes := self._axes(name))}
        operands = [x._replace(domain=ends.get(x.domain or "", x.domain)) for x in operands]
        used = names_of(x.dims for x in operands)
        sizes = {
            name: n for name, n in self.probe.sizes.items() if name in used or not name.startswith(FOUND)
        }
        return replace(self.probe, operands=operands, sizes=sizes)


def _form(ran: Ran) -> Any:
    """Where this changes it is another op: a kernel for 3x3 convolutions need not take 5x5."""
    return [x.ndim for x in ran.results], set(ran.run.windows)


def _subsets(axes: Sequence[Axis]) -> Iterator[Sequence[Axis]]:
    """The smallest first. Many inputs of one shape have too many, so there the likely ones come early."""
    small, large = (
        (subset for size in sizes for subset in combinations(axes, size))
        for sizes in (range(1, 3), range(3, len(axes) + 1))
    )
    in_one_place = ([x for x in axes if x[1] == axis] for axis in dict.fromkeys(axis for _, axis in axes))
    return chain(small, in_one_place, [axes], large) if len(axes) > 7 else chain(small, large)


def final_names(probe: Probe, taken: Collection[str]) -> dict[str, str]:
    """For those that were found. The last of the first input is d, as in x[n, d]."""
    found = [name for name in names_of(x.dims for x in probe.operands) if name.startswith(FOUND)]
    first = probe.operands[0].dims or ()
    inner = [name for dim in first[1:][-1:] for name in dim.names[:1] if name in found and "d" not in taken]
    free = (name for name in chain(_NAMES, (f"n{i}" for i in count(1))) if name not in taken)
    return {name: "d" if name in inner else next(free) for name in found}


def renamed(probe: Probe, names: Mapping[str, str]) -> Probe:
    def dim(old: Dim) -> Dim:
        return Dim(re.sub(r"\w+", lambda word: names.get(word[0], word[0]), old.text))

    operands = [
        x._replace(dims=tuple(map(dim, x.dims or ())), domain=x.domain and dim(Dim(x.domain)).text)
        for x in probe.operands
    ]
    return replace(
        probe, operands=operands, sizes={names.get(name, name): n for name, n in probe.sizes.items()}
    )
