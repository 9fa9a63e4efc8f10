import re
from collections import Counter

import numpy as np
import pytest
from bs4 import BeautifulSoup

from labkit.runs.compare import compare
from labkit.runs.speedup import paired_speedup
from labkit.text.markdown import to_html
from tests.made_up_runs import AWKWARD_NAMES, HOST, row, run_of, verdict


def before_and_after(*times_after):
    return run_of(
        *(
            row(impl, time_us, size=size)
            for size, after in enumerate(times_after, 1)
            for impl, time_us in (("before", 10.0), ("after", after))
        )
    )


def simulated_verdicts(slowdown):
    """Rounds that drift together, with 0.5% noise, a bias of up to 1%, and one wild round."""
    rng, verdicts = np.random.default_rng(0), Counter()
    for _ in range(1000):
        before, after = rng.uniform(10, 12, 24) * rng.normal(1, 0.005, (2, 24))
        after *= (1 + slowdown) * rng.uniform(0.99, 1.01)
        (before, after)[rng.integers(2)][rng.integers(24)] *= 5
        verdicts[paired_speedup(before, after).verdict] += 1
    return verdicts


def test_a_kernel_against_itself_is_rarely_called_different():
    verdicts = simulated_verdicts(0)
    assert verdicts["faster"] + verdicts["slower"] <= 20
    assert verdicts["same"] > 700


def test_a_slowdown_of_three_percent_is_found():
    assert simulated_verdicts(0.03)["slower"] >= 950


def test_the_interval_is_the_sign_tests():
    assert paired_speedup(range(1, 25), [1] * 24) == (12.5, 6, 19)
    assert paired_speedup(range(1, 9), [1] * 8) == (4.5, 1, 8)
    assert paired_speedup(range(1, 8), [1] * 7) is None


def test_verdicts_mean_and_worst_case():
    noisy = [row("before", size=4), row("after", size=4, samples_us=[8.0, 12.5] * 12)]
    comparison = compare(before_and_after(2.5, 10.1, 20.0) + run_of(*noisy), "before", "after")
    assert comparison.df["verdict"].tolist() == ["faster", "same", "slower", "unclear"]
    assert comparison.df["speedup"].tolist() == pytest.approx([4, 1 / 1.01, 0.5, 1.025])
    text = comparison.to_markdown()
    assert "1.194×**, geometric mean of 4 cases" in text
    assert "Worst case: 0.500× on add float32 3" in text
    assert "| add float32 4 | 10.0 | 10.2 | 1.025× | 0.800 to 1.250 | unclear |" in text
    for fact in (
        "NVIDIA H100",
        "driver 580.65",
        "CUDA graph",
        "24 interleaved rounds",
        "```\nlabkit run\n```",
    ):
        assert fact in text


def test_slower_than_looks_at_the_worst_case():
    comparison = compare(before_and_after(1.0, 11.0), "before", "after")
    assert comparison.slower_than(9.9)
    assert not comparison.slower_than(10.1)
    assert not compare(before_and_after(10.1), "before", "after").slower_than(0)
    with pytest.raises(ValueError, match="0 or more"):
        comparison.slower_than(float("nan"))


@pytest.mark.parametrize(
    ("before", "after", "verdict", "fails"),
    [
        ("ok", "wrong", "wrong after", True),
        ("ok", "timeout", "timeout after", True),
        ("ok", "unsupported", "unsupported after", True),
        ("ok", None, "missing after", True),
        ("wrong", "ok", "wrong before", True),
        (None, "ok", "missing before", True),
        ("unsupported", "wrong", "unsupported before, wrong after", True),
        ("unsupported", "ok", "unsupported before", False),
        ("unsupported", "unsupported", "unsupported before, unsupported after", False),
    ],
)
def test_what_was_not_timed_is_shown_and_is_no_pass(before, after, verdict, fails):
    rows = [row(impl, status=status) for impl, status in (("before", before), ("after", after)) if status]
    comparison = compare(before_and_after(5.0) + run_of(*rows), "before", "after")
    assert f"| {verdict} |" in comparison.to_markdown()
    assert comparison.slower_than(1000) is fails


def test_comparing_nothing_is_no_pass():
    run = run_of(row("before", status="unsupported"), row("after", status="unsupported"))
    assert compare(run, "before", "after").slower_than(1000)
    assert "no case could be compared" in compare(run, "before", "after").to_markdown()


def test_too_few_rounds_fall_back_to_the_unpaired_rule():
    run = run_of(
        row("a", samples_us=[10.0] * 3), row("b", samples_us=[10.4] * 3), row("c", samples_us=[20.0] * 3)
    )
    assert compare(run, "a", "b").df["verdict"].tolist() == ["unclear"]
    assert compare(run, "a", "c").slower_than(50)
    assert "too few rounds" in compare(run, "a", "c").to_markdown()


def test_a_warning_of_another_kind_is_not_called_throttling():
    run = run_of(row("before"), row("after", warning="timed alone: together, the impls failed."))
    for text in (compare(run, "before", "after").to_markdown(), run._repr_html_()):
        assert "may be off" in text
        assert "timed alone" in text
        assert "throttled" not in text


def test_warnings_inexact_peers_and_the_host_are_marked():
    run = run_of(row(warning="busy: 2 other processes"), row("cupy", status="inexact", max_ulp=7))
    text = compare(run, "cupy", "labkit").to_markdown()
    assert re.search("busy: 2 other processes.*cupy.*7 ULP", text)
    assert "Host back end" not in text
    assert "Host back end" in compare(run_of(row(**HOST)), "labkit", "labkit").to_markdown()


@pytest.mark.parametrize("name", AWKWARD_NAMES)
def test_a_users_text_stays_text(name):
    text = compare(run_of(row(name, name=name), row("after", name=name)), name, "after").to_markdown()
    page = BeautifulSoup(to_html(text), "html.parser")
    assert (page.select("th")[1].text, page.select("td")[0].text) == (f"{name}, µs", name)


def test_saved_runs_are_scaled_by_their_own_copy_speed():
    old = run_of(*(row(case=case) for case in "abc"), row("cupy"))
    times = {"a": 12.5 * 1.04, "b": 12.5 * 1.1, "c": 5.0}
    new = run_of(
        *(row(time_us=t, case=case, copy_gbps=800.0) for case, t in times.items()), row("cupy", 99.0)
    )
    comparison = compare(old, new)
    assert comparison.df["speedup"].tolist() == pytest.approx([1 / 1.04, 1 / 1.1, 2])
    assert comparison.df["verdict"].tolist() == ["unclear", "slower", "faster"]
    assert (comparison.slower_than(9), comparison.slower_than(11)) == (True, False)
    assert "(unpaired)" in comparison.to_markdown()
    assert "```\nlabkit compare a b\n```" in comparison.to_markdown(command="labkit compare a b")


@pytest.mark.parametrize(
    ("size", "times", "copy_gbps", "ratio"),
    [
        (1, (0.56, 0.59), 400.0, 0.56 / 0.59),  # a slower copy makes no gain,
        (1, (0.5, 1.0), 400.0, 0.5),  # hides no loss of a tiny case,
        (1, (0.5, 0.5), 2000.0, 1),  # and a faster one makes no loss of it
        (1000, (10.0, 12.0), 400.0, 1),
        (1000, (10.0, 8.0), 1250.0, 1),
    ],
)
def test_copy_speed_alone_never_makes_a_case_faster(size, times, copy_gbps, ratio):
    old, new = row(time_us=times[0], size=size), row(time_us=times[1], size=size, copy_gbps=copy_gbps)
    assert compare(run_of(old), run_of(new)).df["speedup"].tolist() == pytest.approx([ratio])


MINE = {"impl": "mine", "notebook": "study"}


@pytest.mark.parametrize(
    ("trouble", "cause"),
    [
        (run_of(verdicts=[verdict(False)]), "check of labkit as add did not pass"),
        (run_of(verdicts=[verdict(False, **MINE, expected=False)]), "check of mine as add did not pass"),
        (run_of(verdicts=[verdict(False, **MINE, tolerated=True)]), "check of mine as add did not pass"),
        (run_of(failed_notebooks={"tour": "Cell 3 raised"}), "notebook tour of"),
        (run_of(interrupted=True), "was cut short"),
        (run_of(unfinished=True), "was cut short"),
        (run_of(pending_notebooks=["tour"]), "was cut short"),
    ],
)
def test_a_run_that_failed_or_was_cut_short_fails_the_gate(trouble, cause):
    sound = before_and_after(5.0)
    sound.meta |= {"failed_notebooks": {}, "pending_notebooks": []}
    troubled = sound + trouble
    for comparison in (
        compare(troubled, "before", "after"),
        compare(sound, troubled),
        compare(troubled, sound),
    ):
        assert comparison.slower_than(1000)
        first_line = comparison.to_markdown().splitlines()[0]
        assert first_line.startswith("**Not a pass:**")
        assert cause in first_line


def test_a_deliberate_mistake_passes_the_gate():
    run = before_and_after(5.0) + run_of(verdicts=[verdict(False, **MINE, expected=True)])
    assert not compare(run, "before", "after").slower_than(0)


def test_a_failed_row_that_no_pair_shows_fails_the_gate_if_it_is_of_what_is_compared():
    sound = before_and_after(5.0)
    crashed = sound + run_of(row("cupy", status="crashed"))
    assert compare(sound, crashed).slower_than(1000)
    assert not compare(crashed, "before", "after").slower_than(0)
    pasted_together = run_of(row("after", size=1, status="wrong"), *sound.rows)
    assert compare(pasted_together, "before", "after").slower_than(1000)


def test_the_table_says_what_was_checked():
    def checked(before, after):
        lines = compare(run_of(row("a", **before), row("b", **after)), "a", "b").to_markdown().splitlines()
        return next(line for line in lines if line.startswith("- Checked: "))

    full = {"checked": "plain and signed values; graph replayed", "guarded": True}
    assert full["checked"] in checked(full, full)
    assert "Unguarded" not in checked(full, full)
    assert "replayed (a) / plain values (b). Unguarded" in checked(full, {"checked": "plain values"})
    assert "may pass: b. Edge" in checked(full, full | {"guarded": False})
    assert "not recorded" in checked({}, {})


def test_a_case_that_the_new_run_lacks_is_no_pass():
    comparison = compare(run_of(row(size=1), row(size=2)), run_of(row(size=1), interrupted=True))
    assert comparison.slower_than(1000)
    assert "the new run was cut short" in comparison.to_markdown()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"device": "NVIDIA H200"}, "different devices"),
        ({"method": "stream"}, "different timing"),
        ({"out_dtype": "float16"}, "different results"),
    ],
)
def test_unlike_runs_are_refused_or_marked(change, cause):
    old, new = run_of(row()), run_of(row(**change))
    with pytest.raises(ValueError, match=cause):
        compare(old, new)
    assert f"forced comparison of {cause}" in compare(old, new, force=True).to_markdown()


def test_bad_requests():
    run = before_and_after(1.0)
    with pytest.raises(ValueError, match="Did you mean 'after'"):
        compare(run, "before", "aftr")
    with pytest.raises(TypeError, match="two impl names"):
        compare(run, "before")
    with pytest.raises(ValueError, match="one sweep"):
        compare(run_of(row("before")) + run_of(row("after")), "before", "after")
    with pytest.raises(ValueError, match="share no case"):
        compare(run, run_of(row()))
    with pytest.raises(ValueError, match="never compared with a GPU"):
        compare(run_of(row()), run_of(row(**HOST)), force=True)


def test_one_case_is_not_called_a_mean():
    text = compare(run_of(row("before", 20.0), row("after", 10.0)), "before", "after").to_markdown()
    assert re.match(r".*after over before.*2\.000×.*add float32 1000.*faster", text)


@pytest.mark.parametrize("both", ["before", "after"])
def test_one_pass_against_two_is_incomparable(both):
    def side(name, impl):
        return row(impl, 20.0 if name == both else 10.0, both_passes=name == both)

    old, new = run_of(side("before", "mine")), run_of(side("after", "mine"))
    together = run_of(side("before", "old"), side("after", "new"))
    for found in (compare(together, "old", "new"), compare(old, new), compare(old, new, force=True)):
        assert found.df.verdict.tolist() == ["incomparable"]
        assert found.df.speedup.isna().all()
        assert found.slower_than(1000)
        text = found.to_markdown()
        assert text.startswith("**Not a pass:** incomparable in 1 case.")
        assert f"{'old' if both == 'before' else 'new'} runs both passes" in text
        assert "×" not in text


def test_an_incomparable_case_is_not_in_the_mean_and_fails_the_gate():
    old = run_of(row(time_us=20.0, size=1, both_passes=True), row(time_us=80.0, size=2, both_passes=True))
    found = compare(old, run_of(row(size=1, both_passes=True), row(size=2)))
    assert "2.000×**, geometric mean of 1 case: 1 faster, 1 incomparable" in found.to_markdown()
    assert found.slower_than(5)
