"""The least size, the multiple and the largest size that a reference takes along each dimension."""

from bisect import bisect_left
from collections.abc import Sequence

from labkit.api.from_torch.dimensions import SizeSearch
from labkit.api.from_torch.probe import Probe
from labkit.spec.dimensions import ANY_SIZE

_LONG = 1032  # a dimension that may be as long has no upper limit that a check would mind
_LONG_LOOP = 40  # likewise, for one over which the reference loops
_MOST_ELEMENTS = 1 << 22  # in the inputs, or in the steps, of a call that looks for one


class LimitSearch(SizeSearch):
    def limits(self, names: Sequence[str]) -> dict[str, range]:
        """The sizes that each may have, where that is not any."""
        steps = {name: self._step(name) for name in names}
        least = {name: self._least(name, steps[name]) for name in names}
        for name in reversed(names):  # a norm may need two elements, along any of its axes
            if self.probe.at(least).attempt():
                break
            least[name] = min(least[name] + steps[name], self.probe.sizes[name])
        smallest = self.probe.at(least) if self.probe.at(least).attempt() else self.probe
        limits = {
            name: range(least[name], self._end(smallest, name, steps[name]), steps[name]) for name in names
        }
        return {name: sizes for name, sizes in limits.items() if sizes != ANY_SIZE[1:]}

    def _step(self, name: str) -> int:
        """The probe keeps an odd multiple, or a product of two sizes would hide what the other must be."""
        size = self.probe.sizes[name]
        for step in (step for step in range(1, size + 1) if size % step == 0):
            for sizes in ((size + step, size + 2 * step), (size - step, size - 2 * step)):
                if all(self.takes(self.probe.at({name: n})) for n in sizes):
                    self.probe = self.probe.at({name: size if size // step % 2 else sizes[0]})
                    return step
        return size

    def _least(self, name: str, step: int) -> int:
        if self.probe.at({name: step}).attempt():
            return step
        sizes = range(step, self.probe.sizes[name] + 1, step)
        return sizes[bisect_left(sizes[:-1], True, key=lambda n: bool(self.probe.at({name: n}).attempt()))]

    def _end(self, smallest: Probe, name: str, step: int) -> int:
        ran, further = smallest.run(), smallest.at({name: smallest.sizes[name] + step}).attempt()
        work = sum(x.elements for x in ran.run.work.values())
        loops = further and further.run.calls > ran.run.calls
        longest = min(_LONG_LOOP if loops else _LONG, _MOST_ELEMENTS * smallest.sizes[name] // max(work, 1))
        sizes = range(smallest.sizes[name], longest + step, step)
        sizes = sizes[: bisect_left(sizes, _MOST_ELEMENTS, key=lambda n: smallest.at({name: n}).elements)]
        if not sizes or smallest.at({name: sizes[-1]}).attempt():
            return ANY_SIZE.stop
        return sizes[bisect_left(sizes, True, key=lambda n: not smallest.at({name: n}).attempt())]
