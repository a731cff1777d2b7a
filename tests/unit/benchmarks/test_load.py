"""The arithmetic of the load generator."""

from benchmarks.load import Load, goodput, summary
from benchmarks.sustained import search


def test_a_late_start_a_long_gap_and_a_failure_each_miss_the_targets():
    answers = [[1, 1.5, 2], [16, 16.1, 16.2], [1, 2.5, 2.6], None]
    figures = summary(answers, [0, 1, 2, 3], Load(tokens=3))
    assert (figures["requests"], figures["failed"], figures["within_targets"]) == (4, 1, 1)
    assert figures["first_token_s"]["p50"] == 1 and figures["tokens_per_s"] == round(9 / 17.2, 1)


def test_goodput_takes_the_runs_of_a_rate_together():
    runs = [{"rate": rate, "requests": 40, "within_targets": n} for rate, n in ((1, 40), (1, 32), (2, 36), (2, 35))]
    assert (goodput(runs), goodput(runs[3:])) == (1, 0)


def test_the_search_brackets_the_goodput_from_either_side():
    def tried(limit, guess):
        runs = search(lambda rate: {"rate": rate, "requests": 1, "within_targets": rate <= limit}, [1, 2, 3, 4], guess)
        return [run["rate"] for run in runs]

    assert [tried(2, 0), tried(1, 3), tried(0, 0), tried(9, 9)] == [[1, 2, 3], [1, 2, 3], [1], [4]]
