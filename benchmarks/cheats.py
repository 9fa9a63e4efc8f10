"""What each impl of tests/bench/cheats.py gains on the honest kernel. Prints Markdown; needs a GPU.

python benchmarks/cheats.py [part of a name ...]
Exits with 1 if one gains over 5%, or the honest one has no time.
"""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # the tests are not installed

import labkit as lk
from tests.bench.cheats import CHEATS

MOST_GAIN = 1.05


def main(parts):
    print(f"# Cheats on {lk.get_backend('cuda').describe()['device']}\n")
    print("| Impl | Method | Honest, µs | Gain | Its row says |\n|---|---|--:|--:|---|")
    misses = 0
    for name, cheat in CHEATS.items():
        if any(part in name for part in parts or [""]):
            row, honest = lk.sweep(lk.add, cheat.impls(), shapes=cheat.size).rows
            gain = honest["time_us"] and row["time_us"] and honest["time_us"] / row["time_us"]
            misses += not honest["time_us"] or (gain or 0) > MOST_GAIN
            cells = [
                name.replace("_", " "),
                honest["method"],
                f"{honest['time_us']:.2f}" if honest["time_us"] else honest["detail"],
                f"{gain:.2f}" if gain else row["status"],
                row["detail"][:80] or row["warning"],
            ]
            print(f"| {' | '.join(cells)} |", flush=True)
    return int(misses > 0)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
