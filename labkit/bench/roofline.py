"""A timed row against the roof: the speed of a copy, or the peak of its products."""

from collections import Counter
from collections.abc import Collection
from fractions import Fraction

from labkit.backends.base import Backend
from labkit.bench import peaks
from labkit.bench.batch import device_id
from labkit.frameworks.torch_autograd import TorchBothPasses
from labkit.impls.impl import Impl
from labkit.runs.rows import Row
from labkit.spec.call import Call
from labkit.spec.dimensions import LEADING
from labkit.spec.products import FORMATS, Products, format_of, scaled, widest, width

# Past a peak. A GPU may boost beyond its rated clock. A CPU may have matrix units that its BLAS leaves idle.
_MARGIN = {"cuda": 1.25, "host": 100}


class BeyondTheRoof(Exception):
    """No real work has that speed."""


def needed_products(call: Call, are_drawn: bool = True) -> Products:
    """A declared count wins, and is shared among the formats as the reference's own is.

    `are_drawn`: the inputs are labkit's. A user's own may be sparse.
    """
    found = call.products() if call.products else Products(Counter())
    if call.flops is None:
        return found._replace(is_least=found.is_least and are_drawn)
    largest = sorted((x.layout for x in call.operands if x.layout), key=lambda x: x.size)[-2:]
    shares = found.flops or Counter([widest(format_of(x.dtype.name) for x in largest)])
    return Products(scaled(shares, Fraction(call.flops, shares.total())), is_least=True)


def done_by(impl: Impl, products: Products) -> Products:
    """With those of the forward pass, if a gradient's impl is timed with it."""
    if impl.autograd or (isinstance(impl.adapter, TorchBothPasses) and not impl.adapter.saves_values):
        return products._replace(flops=products.flops + Counter(products.forward))
    return products


def rating(row: Row, products: Products, dimensions: Collection[str], backend: Backend) -> Row:
    """The columns that follow from the row's time, its share of copy speed and its precision."""
    at_memory = {"pct_of_limit": row["pct_of_copy"], "limit": "memory"}
    flops, advice = _as_cut(products.flops, row["precision"]), _how_to_state(dimensions)
    if not flops:
        return _doubted(products, advice) if products.doubt else at_memory
    total, formats = flops.total(), " + ".join(sorted(flops, key=width))
    tflops = total / max(row["time_us"], 1e-9) / 1e6
    counted = {"flops": total, "tflops": tflops, "products": formats}
    device = device_id(backend)
    peak = _mixed(flops, {format: peaks.peak_tflops(backend, device, format) for format in flops})
    if products.doubt:  # but if the memory binds even with all of them, it does with fewer
        return at_memory if peak and 100 * tflops / peak <= row["pct_of_copy"] else _doubted(products, advice)
    if not peak:
        return counted | {"unrated": f"labkit cannot measure the peak of {formats} products on this device."}
    if tflops <= _MARGIN[backend.name] * peak:
        at_peak = {"pct_of_limit": 100 * tflops / peak, "limit": "products"}
        nearer = max(at_memory, at_peak, key=lambda each: each["pct_of_limit"])
        return counted | {"peak_tflops": peak} | nearer
    speed = f"{total:,} flops in that time would be {tflops / peak:,.1f} times the peak of {formats} products"
    if products.is_least and _is_unreachable(tflops, flops, backend):
        raise BeyondTheRoof(
            f"{row['time_us']:.3g} µs is refused: {speed}. The impl may skip work or run it outside the "
            f"timer, or the op needs fewer flops. {advice}"
        )
    return {
        "unrated": f"{speed}, so the impl does fewer flops, or uses a faster format. {advice} "
        "Or give the impl its lk.Precision."
    }


def _doubted(products: Products, advice: str) -> Row:
    count = f" As written it has {products.flops.total():,}." if products.flops else ""
    return {"unrated": f"The flops cannot be counted from the reference: {products.doubt}.{count} {advice}"}


def _how_to_state(dimensions: Collection[str]) -> str:
    names = ", ".join(name for name in dimensions if name != LEADING)
    each = f", for one entry of {LEADING}" if LEADING in dimensions else ""
    return f"Declare the op with the flops that a kernel needs{each}: `flops=lambda {names}: ...`."


def _as_cut(flops: Counter[str], precision: str) -> Counter[str]:
    """`precision` is a label, which starts with the format that the operands are cut to, if they are."""
    cut = format_of(precision.partition(" + ")[0])
    return sum(
        (Counter({min(each, cut, key=width) if cut in FORMATS else each: n}) for each, n in flops.items()),
        Counter(),
    )


def _mixed(flops: Counter[str], speeds: dict[str, float | None]) -> float | None:
    """The speed of all those products, one after another."""
    times = [flops[format] / speed for format, speed in speeds.items() if speed]
    return flops.total() / sum(times) if len(times) == len(flops) else None


def _is_unreachable(tflops: float, flops: Counter[str], backend: Backend) -> bool:
    """A GPU is held to its specification, as a busy one measures a low peak."""
    if backend.name == "host":
        return True
    specified = _mixed(flops, {format: peaks.specified_tflops(backend, format) for format in flops})
    return bool(specified and tflops > _MARGIN["cuda"] * specified)
