"""The shapes of a reference's results, and its cost, at any sizes: from a small call for each dimension."""

from collections.abc import Iterator, Mapping
from functools import cache
from math import log, prod

from labkit.api.from_torch.probe import Probe
from labkit.api.from_torch.reference import Ran
from labkit.layout import Shape
from labkit.numerics.aten.plain import Work
from labkit.spec.dimensions import LEADING, Dim, Dims, Sizes, names_of, shape_of

UNKNOWN = Dim("?")  # a size that is not an input's, as a convolution's is

_CALL = 4000  # elements that take as long as the start of one ATen op
_INPUT = 3  # steps that take as long as drawing, copying and comparing an input
_RUNS_WITH_PRODUCTS = 3  # on average, as the steps that follow one often need perturbed runs
_CHEAP = 1 << 18  # elements of all the steps
_MOST_MEASURED = 1 << 28  # likewise


class Forecast:
    """Raises whatever the reference does on `probe`."""

    def __init__(self, probe: Probe, limits: Mapping[str, range]) -> None:
        self.probe, self._limits, self._base = probe, limits, probe.run()
        self._changed = dict(self._with_each_changed())
        self.dims = [self._dims_of(number) for number in range(len(self._base.results))]
        self._costs: dict[object, float] = {}
        self._results_at = cache(self._measured)

    def _with_each_changed(self) -> Iterator[tuple[str, tuple[Probe, Ran]]]:
        for name in names_of(x.dims for x in self.probe.operands):
            size, step = self.probe.sizes[name], self._limits.get(name, range(0)).step
            for other in (self.probe.at({name: n}) for n in (2 * size, size - step) if n > 0):
                if (ran := other.attempt()) and len(ran.results) == len(self._base.results):
                    yield name, (other, ran)
                    break

    def _dims_of(self, number: int) -> Dims:
        calls = [(self.probe, self._base), *self._changed.values()]
        shapes = [(probe, tuple(ran.results[number].shape)) for probe, ran in calls]
        rank = self.probe.leading_rank
        leads = all(probe.whole_sizes.get(LEADING) == shape[:rank] for probe, shape in shapes)
        known = [dim for x in self.probe.operands for dim in x.dims or () if dim.text != LEADING]
        known += [Dim(name) for name in self.probe.sizes if name != LEADING]

        def dim_of(axis: int) -> Dim:
            candidates = [Dim(str(shapes[0][1][axis])), *known]
            fitting = (
                x for x in candidates if all(s[axis : axis + 1] == (x.size(p.sizes),) for p, s in shapes)
            )
            return next(fitting, UNKNOWN)

        return *[Dim(LEADING)] * leads, *map(dim_of, range(rank * leads, len(shapes[0][1])))

    def shape(self, number: int, sizes: Sizes) -> Shape | None:
        return None if UNKNOWN in self.dims[number] else shape_of(self.dims[number], sizes)

    def measured_shape(self, number: int, sizes: Sizes) -> Shape:
        """In a costly call, an unknown size is measured with only the dimensions that decide it as large."""
        shape: list[int] = []
        is_cheap = self.at({name: prod(size) for name, size in sizes.items()}) <= _CHEAP
        for axis, dim in enumerate(self.dims[number], -len(self.dims[number])):
            if dim != UNKNOWN:
                shape += shape_of((dim,), sizes)
                continue
            own = self._base.results[number].shape[axis]
            deciding = (
                name
                for name, (_, ran) in self._changed.items()
                if is_cheap or ran.results[number].shape[axis] != own
            )
            shape.append(
                self._results_at(tuple((name, prod(sizes[name])) for name in deciding))[number][axis]
            )
        return tuple(shape)

    def _measured(self, sizes: tuple[tuple[str, int], ...]) -> list[Shape]:
        probe = self.probe.at(dict(sizes))
        if self.at(probe.sizes) > _MOST_MEASURED:
            raise ValueError("its sizes are too large for the reference")
        if not (ran := probe.attempt()):
            raise ValueError("the reference does not take its sizes")
        return [tuple(x.shape) for x in ran.results]

    @property
    def ops(self) -> list[str]:
        """The names of the ATen ops that it calls."""
        return list(self._base.run.work)

    @property
    def writes(self) -> bool:
        """Whether it has an in-place op."""
        return bool(self._base.run.writes)

    @property
    def loops(self) -> bool:
        return any(ran.run.calls != self._base.run.calls for _, ran in self._changed.values())

    def at(self, sizes: Mapping[str, int]) -> float:
        """In elements of all its steps."""
        if (key := tuple(sizes.items())) not in self._costs:
            steps = sum(self._grown("elements", sizes)) + _CALL * sum(self._grown("calls", sizes))
            runs = _RUNS_WITH_PRODUCTS if self._base.run.has_products else 1
            self._costs[key] = _INPUT * self.probe.at(sizes).elements + runs * steps
        return self._costs[key]

    def largest_step(self, sizes: Mapping[str, int]) -> int:
        return round(max(self._grown("largest", sizes), default=0))

    def _grown(self, measure: str, sizes: Mapping[str, int]) -> Iterator[float]:
        """For each ATen op, as a whole power of each size."""
        for op, work in self._base.run.work.items():
            grown = amount = getattr(work, measure)
            for name, (probe, ran) in self._changed.items():
                base, other = self.probe.sizes[name], getattr(ran.run.work.get(op, Work()), measure)
                power = round(log(other / amount) / log(probe.sizes[name] / base)) if amount and other else 0
                grown *= (sizes.get(name, base) / base) ** max(power, 0)
            yield grown
