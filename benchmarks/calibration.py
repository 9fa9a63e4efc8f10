"""How often `compare` cries wolf, and how often it finds a 3% slowdown. Prints Markdown; needs a GPU."""

from collections import Counter
from pathlib import Path
from statistics import median
from time import perf_counter

import labkit as lk

TRIALS = 100
PLANTED = 1.03
SIZES = {"1 MB": 87_040, "100 MB": 8_333_312}  # elements, at 12 bytes each

kernel = lk.Kernel(Path(__file__).with_suffix(".cu"))


def with_delay(delay):
    def impl(x, y, *, out):
        kernel[(x.size // 4 + 255) // 256, 256](x, y, out, x.size // 4, delay)

    return impl


def comparison(size, delay, seed=0, rounds=24):
    impls = {"before": with_delay(0), "after": with_delay(delay)}
    run = lk.sweep(lk.add, impls, shapes=[size], seed=seed, rounds=rounds)
    return lk.compare(run, "before", "after").df.iloc[0]


def slowdown(size, delay):
    return median(1 / comparison(size, delay, seed, rounds=48).speedup for seed in range(3))


def delay_for(size):
    """The delay that comes nearest to the planted slowdown, by bisection."""
    low, high = 0, 1
    while slowdown(size, high) < PLANTED:
        low, high = high, 4 * high
    while high - low > max(1, high // 50):
        middle = (low + high) // 2
        low, high = (middle, high) if slowdown(size, middle) < PLANTED else (low, middle)
    return min((low, high), key=lambda delay: abs(slowdown(size, delay) - PLANTED))


if __name__ == "__main__":
    print(f"# Calibration of `compare` on {lk.get_backend('cuda').describe()['device']}\n")
    print("| Size | Impl | Median slowdown | Range | faster | slower | same | unclear | Seconds each |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|")
    for label, size in SIZES.items():
        for name, delay in {"itself": 0, "planted 3%": delay_for(size)}.items():
            start = perf_counter()
            rows = [comparison(size, delay, seed) for seed in range(TRIALS)]
            seconds = (perf_counter() - start) / TRIALS
            counts = Counter(row.verdict for row in rows)
            percents = sorted(100 / row.speedup - 100 for row in rows)
            spread = f"{median(percents):.2f}% | {percents[0]:.2f} to {percents[-1]:.2f}%"
            verdicts = " | ".join(str(counts[verdict]) for verdict in ("faster", "slower", "same", "unclear"))
            print(f"| {label} | {name} | {spread} | {verdicts} | {seconds:.2f} |", flush=True)
