import bisect
import hashlib
from collections import Counter
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from speechmill.base.errors import UserError
from speechmill.batching.plan import Plan, PlanInputs, ProbedSizes
from speechmill.batching.settings import BatchSettings

QWEN = {"buckets": [3, 5, 7, 10, 15, 20, 30], "size": [56, 32, 24, 16, 10, 8, 4]}


def plan_of(inputs, micro_batches=2, seed=0, fit=None, **keys):
    return Plan(inputs, BatchSettings(**keys), seed=seed, micro_batches=micro_batches, fit=fit)


def steps_of(plan, epoch=0):
    first = epoch * plan.steps_per_epoch
    return [[rows.tolist() for rows in plan.step(first + n)] for n in range(plan.steps_per_epoch)]


def batches_of(plan, epoch=0):
    return [rows for step in steps_of(plan, epoch) for rows in step]


def padding(batches, lengths):
    real = sum(lengths[rows].sum() for rows in batches)
    return 1 - real / sum(len(rows) * lengths[rows].max() for rows in batches)


@st.composite
def plans(draw, temperatures=(1.0, 0.7, 0.3, 0.0)):
    """Any mix of caps, on up to 400 utterances of up to 30 s and 100 tokens."""
    random = np.random.RandomState(draw(st.integers(0, 999)))
    count = draw(st.sampled_from([1, 2, 3, 7, 30, 150, 400]))
    duration_s = draw(
        st.sampled_from(
            [
                random.uniform(0.001, 30, count),
                random.lognormal(0, 0.3, count).round(1).clip(0.1, 30),
                random.choice([0.1, 3, 3.0000001, 5, 30], count),
                np.full(count, 0.1),
            ]
        )
    )
    tokens = random.randint(0, draw(st.sampled_from([1, 10, 101])), count)
    language = random.choice(3, count, p=draw(st.sampled_from([[0.9, 0.08, 0.02], [0.5, 0, 0.5]])))
    inputs = PlanInputs(np.arange(count), duration_s, tokens, language, ("en", "hi", "ta"))
    keys = draw(st.sampled_from([{}, {}, QWEN, {"buckets": [4, 8, 12, 16]}, {"size": 5}]))
    keys = keys | {
        "max_seconds": draw(st.none() | st.floats(30, 200)),
        "max_utterances": draw(st.none() | st.integers(1, 40)),
        "max_tokens": draw(st.none() | st.integers(100, 600)),
        "looseness": draw(st.sampled_from([0, 0.03, 0.3, 1])),
        "temperature": draw(st.sampled_from(temperatures)),
        "short_first_epochs": draw(st.integers(0, 1)),
        "mix_lengths": draw(st.booleans()),
    }
    fit = None
    capped = any(map(keys.get, ["max_seconds", "max_utterances", "max_tokens", "size"]))
    if not capped or draw(st.booleans()):
        sizes = random.randint(1, 30, (3, 3)).tolist()
        fit = ProbedSizes(durations_s=[1, 5, 30], tokens=[5, 70, 100], sizes=sizes)
    return plan_of(
        inputs, draw(st.sampled_from([1, 2, 3, 8])), draw(st.integers()), fit, **keys
    ), fit


@given(plans(temperatures=[1.0]), st.integers(0, 10**9))
def test_at_temperature_one_each_utterance_appears_once_an_epoch(case, epoch):
    plan, _ = case
    rows = [row for batch in batches_of(plan, epoch) for row in batch]
    assert sorted(rows) == list(range(len(plan.inputs)))


@settings(max_examples=150)
@given(plans(), st.integers(0, 50))
def test_no_cap_is_broken(case, epoch):
    plan, fit = case
    caps = plan.settings
    for rows in filter(None, batches_of(plan, epoch)):
        durations_s, tokens = plan.inputs.duration_s[rows], plan.inputs.tokens[rows].max()
        assert len(rows) * durations_s.max() <= (caps.max_seconds or np.inf)
        assert len(rows) * tokens <= (caps.max_tokens or np.inf)
        assert len(rows) <= (caps.max_utterances or np.inf)
        (bucket,) = {bisect.bisect_left(caps.buckets, seconds) for seconds in durations_s}
        size = caps.size[bucket] if isinstance(caps.size, tuple) else caps.size
        assert len(rows) <= (size or np.inf)
        if fit:
            sizes = fit.sizes[bisect.bisect_left(fit.durations_s, durations_s.max())]
            assert len(rows) <= sizes[bisect.bisect_left(fit.tokens, tokens)]


@given(plans(), st.integers(0, 50))
def test_every_slot_has_a_batch_unless_utterances_run_out(case, epoch):
    plan, _ = case
    steps = steps_of(plan, epoch)
    assert {len(step) for step in steps} == {plan.micro_batches}
    assert all(any(step) for step in steps)
    sizes = [len(rows) for step in steps for rows in step]
    assert sum(sizes) == len(plan.inputs)
    assert sizes.count(0) == max(len(sizes) - len(plan.inputs), 0)


@given(plans(temperatures=[0.0, 0.3, 0.7]))
def test_a_language_goes_through_all_its_utterances_before_it_repeats_one(case):
    plan, _ = case
    seen = np.zeros(len(plan.inputs), dtype=int)
    for epoch in range(6):
        np.add.at(seen, np.concatenate(batches_of(plan, epoch)).astype(int), 1)
        for language in set(plan.inputs.language):
            assert np.ptp(seen[plan.inputs.language == language]) <= 1


@given(plans(), st.data())
def test_any_step_is_the_same_reached_directly_or_in_turn(case, data):
    plan, fit = case
    in_turn = [step for epoch in range(3) for step in steps_of(plan, epoch)]
    n = data.draw(st.integers(0, len(in_turn) - 1))
    fresh = Plan(
        plan.inputs, plan.settings, seed=plan.seed, micro_batches=plan.micro_batches, fit=fit
    )
    assert [rows.tolist() for rows in fresh.step(n)] == in_turn[n]


@pytest.mark.parametrize(
    ("temperature", "drawn"),
    [(1, [900, 400, 100]), (0.5, [700, 467, 233]), (0, [467, 467, 466])],  # 30 : 20 : 10 at 0.5.
)
def test_languages_are_drawn_by_share_to_the_temperature(inputs_of, temperature, drawn):
    language = np.repeat([0, 1, 2], [900, 400, 100])
    plan = plan_of(inputs_of(np.ones(1400), language=language), size=10, temperature=temperature)
    for epoch in (0, 7):
        assert np.bincount(language[np.concatenate(batches_of(plan, epoch))]).tolist() == drawn


def test_copies_of_a_boosted_utterance_seldom_share_a_batch(realistic):
    batches = batches_of(plan_of(realistic(20_000), max_seconds=120, temperature=0.3))
    repeats = 20_000 - len({row for rows in batches for row in rows})
    assert sum(len(rows) - len(set(rows)) for rows in batches) < 0.1 * repeats


@pytest.mark.parametrize("durations_s", [np.ones(2000), np.linspace(0.5, 1.5, 2000)])
def test_a_small_corpus_gets_new_company_in_every_epoch(inputs_of, durations_s):
    plan = plan_of(inputs_of(durations_s, np.arange(2000) % 9), max_seconds=20)
    first, second = (
        {pair for rows in batches_of(plan, epoch) for pair in combinations(sorted(rows), 2)}
        for epoch in (0, 1)
    )
    assert len(first & second) < 0.2 * len(first)


def test_epochs_and_seeds_differ_in_order_and_membership(realistic):
    inputs = realistic(10_000)
    plan, other = (plan_of(inputs, seed=seed, max_seconds=120) for seed in (0, 1))
    first = batches_of(plan)
    for batches in (batches_of(plan, 1), batches_of(other)):
        assert len(set(map(frozenset, first)) & set(map(frozenset, batches))) < 0.05 * len(first)
        longest_s = [[inputs.duration_s[rows].max() for rows in each] for each in (first, batches)]
        assert abs(np.corrcoef(longest_s)[0, 1]) < 0.15


def test_a_large_corpus_has_full_batches_with_little_padding_and_even_steps(realistic):
    inputs = realistic(200_000)
    plan = plan_of(inputs, micro_batches=8, max_seconds=200)
    batches = batches_of(plan)
    assert padding(batches, inputs.duration_s) < 0.02
    assert padding(batches, inputs.tokens) < 0.05
    assert inputs.duration_s.sum() / len(batches) > 0.94 * 200
    work = np.reshape([len(rows) * inputs.duration_s[rows].max() for rows in batches], (-1, 8))
    assert np.quantile(work.max(axis=1) / work.mean(axis=1), 0.99) < 1.05
    assert work.sum(axis=0).max() / work.sum(axis=0).mean() < 1.005


@pytest.mark.parametrize("keys", [QWEN, {"size": 16}, {"max_seconds": 120, "max_utterances": 16}])
def test_slots_carry_like_work_when_batches_do_not(realistic, keys):
    inputs = realistic(20_000)
    batches = batches_of(plan_of(inputs, micro_batches=8, **keys))
    work = np.reshape([len(rows) * inputs.duration_s[rows].max() for rows in batches], (-1, 8))
    assert work.max(axis=1).sum() / work.mean(axis=1).sum() < 1.05


def test_under_a_token_cap_alone_slots_carry_like_tokens(realistic):
    inputs = realistic(20_000)
    batches = batches_of(plan_of(inputs, micro_batches=8, max_tokens=600))
    work = np.reshape([len(rows) * inputs.tokens[rows].max() for rows in batches], (-1, 8))
    assert work.max(axis=1).sum() / work.mean(axis=1).sum() < 1.05


def test_fixed_buckets_give_their_sizes(inputs_of):
    inputs = inputs_of(np.repeat([2.9, 3.0, 3.01, 29.0], [56, 56, 64, 8]))
    batches = batches_of(plan_of(inputs, **QWEN))
    assert Counter(map(len, batches)) == {56: 2, 32: 2, 4: 2}


def test_a_constant_size_spreads_its_shortfall(realistic):
    batches = batches_of(plan_of(realistic(1000), size=16))
    assert Counter(map(len, batches)) == {16: 40, 15: 24}  # 64 batches, for 32 whole steps.


def test_one_long_clip_does_not_shrink_the_batches_of_the_rest(inputs_of):
    plan = plan_of(inputs_of([19.0] + [1.0] * 2000), micro_batches=1, max_seconds=20)
    assert plan.steps_per_epoch == 101


def test_a_division_that_rounds_up_does_not_break_the_cap(inputs_of):
    assert 1.7 / 0.1 == 17 and 17 * 0.1 > 1.7
    plan = plan_of(inputs_of([0.1] * 17), micro_batches=1, max_seconds=1.7)
    assert plan.steps_per_epoch == 2


def test_looseness_runs_from_sorted_to_random_batches(realistic):
    inputs = realistic(16_000)
    paddings = [
        padding(batches_of(plan_of(inputs, size=16, looseness=looseness)), inputs.duration_s)
        for looseness in (0, 0.1, 0.5, 1)
    ]
    shuffled = np.random.RandomState(1).permutation(16_000).reshape(-1, 16)
    assert paddings == sorted(paddings)
    assert paddings[0] < 0.02
    assert paddings[-1] == pytest.approx(padding(shuffled, inputs.duration_s), abs=0.01)


def test_only_the_first_epochs_go_from_short_clips_to_long(realistic):
    inputs = realistic(3000)
    plan = plan_of(inputs, max_seconds=60, short_first_epochs=2)
    longest_s = [
        [inputs.duration_s[np.concatenate(step)].max() for step in steps_of(plan, epoch)]
        for epoch in range(3)
    ]
    assert [each == sorted(each) for each in longest_s] == [True, True, False]


@pytest.mark.parametrize("cap", [{"size": 8}, {"max_seconds": 60}])
def test_mixed_steps_take_the_same_batches_from_every_part_of_the_range(realistic, cap):
    inputs = realistic(3000)
    alike, mixed = (plan_of(inputs, 4, mix_lengths=mix, **cap) for mix in (False, True))
    assert sorted(batches_of(mixed, 0)) == sorted(batches_of(alike, 0))

    steps = steps_of(mixed, 0)
    longest_s = np.array([[inputs.duration_s[rows].max() for rows in step] for step in steps])
    parts = np.sort(longest_s, axis=1).T
    assert (parts.max(axis=1)[:-1] <= parts.min(axis=1)[1:]).all()
    assert abs(np.corrcoef(parts[0], parts[-1])[0, 1]) < 0.3  # Chance decides which meet,
    assert set(longest_s.argmax(axis=1)) == {0, 1, 2, 3}  # and who gets the longest.


def test_steps_hold_corpus_rows_and_not_positions():
    zeros = np.zeros(3, dtype=int)
    inputs = PlanInputs(np.array([70, 5, 12]), np.ones(3), zeros, zeros, ("en",))
    assert sorted(np.concatenate(plan_of(inputs, size=8).step(0))) == [5, 12, 70]


@pytest.mark.parametrize(("temperature", "digest"), [(1, "bef78f39db4d"), (0.3, "cc9cc8582f9f")])
def test_the_order_is_the_one_that_earlier_checkpoints_were_trained_on(
    inputs_of, temperature, digest
):
    """A resumed run finds its place by step number, on any machine and after any upgrade."""
    n = np.arange(5000)
    inputs = inputs_of(0.5 + n * 7919 % 2000 / 100, n * 31 % 97, np.minimum(n % 11, 2))
    plan = plan_of(inputs, micro_batches=4, seed=7, max_seconds=90, temperature=temperature)
    assert hashlib.sha256(str(steps_of(plan, 3)).encode()).hexdigest()[:12] == digest


@pytest.mark.parametrize(
    ("durations_s", "keys", "message"),
    [
        ([1.0], {}, "nothing limits a batch"),
        ([], {"size": 2}, "no utterances"),
        ([1.0, np.nan], {"size": 2}, "positive number"),
        ([1.0, 0.0], {"size": 2}, "positive number"),
        ([1.0, 21.0], {"max_seconds": 20}, "too long for any batch"),
        ([1.0, 31.0], QWEN, "too long for any batch"),
    ],
)
def test_inputs_that_cannot_be_planned_are_refused(inputs_of, durations_s, keys, message):
    with pytest.raises(UserError, match=message):
        plan_of(inputs_of(durations_s), **keys)
