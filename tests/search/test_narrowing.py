"""The search among changes, against made-up losses whose causes are known."""

import math
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from enginecompare.search.narrowing import Narrowing, first_bad


def narrowed(count, gap_of, first_spread=math.inf):
    tried = set()

    def counted(changes):
        tried.add(frozenset(changes))
        return gap_of(set(changes))

    sets = Narrowing(counted, lambda change: change >= first_spread).smallest_sets(range(count))
    return sorted(map(sorted, sets)), len(tried)


@pytest.mark.parametrize("count", [1, 2, 17, 272, 4096])
def test_one_change_among_many_takes_trials_by_the_logarithm(count):
    for culprit in {0, count - 1, *random.Random(count).choices(range(count), k=20)}:
        sets, trials = narrowed(count, lambda made, culprit=culprit: (culprit in made) + 0.05 * len(made) / count)
        assert sets == [[culprit]] and trials <= 2 + 2 * math.ceil(math.log2(count))


@given(st.sets(st.integers(0, 63), min_size=2, max_size=3))
def test_changes_that_act_only_together_are_one_set(needed):
    assert narrowed(64, lambda made: float(needed <= made))[0] == [sorted(needed)]


@given(st.lists(st.integers(0, 63), min_size=2, max_size=2, unique=True))
def test_two_causes_are_two_sets(both):
    found, _ = narrowed(64, lambda made: 0.6 * (both[0] in made) + 0.4 * (both[1] in made))
    assert found == sorted([one] for one in both)


def test_a_loss_that_is_spread_over_all_has_no_set_and_takes_few_trials():
    sets, trials = narrowed(272, lambda made: len(made) / 272, first_spread=0)
    assert sets == [] and trials <= 8


def test_a_fault_is_found_beside_rounding_that_is_larger():
    assert narrowed(273, lambda made: 0.3 * (0 in made) + 0.7 * len(made - {0}) / 272, first_spread=1)[0] == [[0]]


def test_a_change_that_cannot_run_without_another_is_named_with_it():
    assert narrowed(8, lambda made: 0.0 if 6 not in made else 1.0 if 1 in made else math.nan)[0] == [[1, 6]]


def test_no_gap_has_no_cause():
    assert narrowed(8, lambda made: 0.0)[0] == []


@given(st.integers(2, 200).flatmap(lambda count: st.tuples(st.just(count), st.integers(1, count - 1))))
def test_the_first_bad_build_is_found_without_trying_the_ends(case):
    (count, bad), asked = case, []
    assert first_bad(count, lambda place: asked.append(place) or place >= bad) == bad
    assert len(asked) <= math.ceil(math.log2(count)) and not {0, count - 1} & set(asked)
