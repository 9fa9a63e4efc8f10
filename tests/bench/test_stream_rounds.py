"""The arithmetic of the `stream` method, on a simulated host and device."""

import random
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest

from labkit.bench import timer
from labkit.bench.buffer_sets import RoundData
from labkit.bench.rounds import StreamRounds


class Machine:
    """Times are in µs. It stands in for the back end, and for an impl's calls."""

    def __init__(self, count, host, kernel):
        self.backend, self.count, self.host, self.kernel = self, count, host, kernel
        self.now = self.idle_at = 0

    def seconds(self):
        return self.now / 1e6

    def synchronize(self):
        self.now = max(self.now, self.idle_at) + 15

    def call(self, number):
        self.now += self.host(number)
        self.idle_at = max(self.now, self.idle_at) + self.kernel(number)
        return np.zeros(1)

    def run(self, clock, contents, record):
        self.contents = contents
        return clock([partial(self.call, number) for number in range(len(contents.picks))])[0]


@pytest.fixture
def rounds_of(monkeypatch):
    def rounds_of(count, host, kernel):
        machine = Machine(count, host, kernel)
        monkeypatch.setattr(timer, "perf_counter", machine.seconds)
        contents = RoundData(np.zeros(count, int), np.zeros(count, bool))
        return [StreamRounds(machine).time(contents) for _ in range(20)]

    return rounds_of


def cold_host(number):
    return 10 + (random.uniform(300, 900) if number == 0 else 0)


@pytest.mark.parametrize(("count", "kernel"), [(3, 400), (5, 400), (16, 400), (5, 20), (16, 20)])
def test_a_cold_start_of_the_host_moves_no_round(rounds_of, count, kernel):
    assert rounds_of(count, cold_host, lambda number: kernel) == pytest.approx([kernel] * 20)


def test_in_a_round_of_two_calls_the_first_cannot_hide_the_work_of_both(rounds_of):
    assert min(rounds_of(2, lambda number: 800 * (number == 0), lambda number: 0)) >= 400


@pytest.mark.parametrize("judged", [0, 1, 2])
def test_the_short_run_does_not_teach_a_cache_the_new_data(monkeypatch, judged):
    def kernel(number):
        if machine.contents.perturbed[number]:
            return 2000
        seen.append(machine.contents.picks[number])
        return 2000 if seen.count(seen[-1]) == 1 else 1000

    is_judged = np.arange(3) == judged
    for _ in range(20):
        machine, seen = Machine(3, cold_host, kernel), []
        monkeypatch.setattr(timer, "perf_counter", machine.seconds)
        assert StreamRounds(machine).time(RoundData(is_judged.astype(int), ~is_judged)) == pytest.approx(2000)


def test_the_hosts_time_counts_where_it_is_the_longer(rounds_of):
    assert rounds_of(16, lambda number: 90, lambda number: 10) == pytest.approx([90] * 20)


@pytest.mark.parametrize("early", [0, 1])
def test_work_that_is_moved_into_a_leading_call_still_counts_by_half(rounds_of, early):
    assert min(rounds_of(16, lambda number: 1, lambda number: 16 * 200 * (number == early))) >= 100


@pytest.mark.parametrize("count", [1, 2])
def test_with_no_call_to_take_off_the_time_is_never_too_short(rounds_of, count):
    assert all(5000 < time < 5100 for time in rounds_of(count, lambda number: 60, lambda number: 5000))


@pytest.mark.parametrize(
    ("free_gb", "case_gb", "calls"), [(80, 0.5, 16), (80, 0.8, 13), (80, 0.1, 43), (16, 0.8, 5), (80, 6, 3)]
)
def test_a_large_case_gets_more_calls_where_memory_is_free(free_gb, case_gb, calls):
    device = SimpleNamespace(mem_info=[int(free_gb * 1e9)], attributes={"L2CacheSize": 50 << 20})
    xp = SimpleNamespace(
        cuda=SimpleNamespace(Device=lambda: device),
        get_default_memory_pool=lambda: SimpleNamespace(free_bytes=lambda: 0),
    )
    size = int(case_gb * 1e9)
    assert timer.calls_in_a_round(SimpleNamespace(name="cuda", xp=xp), "stream", size, size) == calls
