"""The retention flags, against a model that judges each step by itself."""

import math

from hypothesis import given, settings
from hypothesis import strategies as st

from MaxText.checkpointing import Options
from MaxText.checkpointing.directory.step_info import StepInfo
from MaxText.checkpointing.run import Step, retention

UNRANKED = "no number"

numbers = st.integers(0, 3) | st.sampled_from([0.5, -1.5, math.nan, math.inf, -math.inf])
# Each is the metrics that a step was saved with, and what they mean.
metrics = st.one_of(
    numbers.map(lambda x: ({"loss": x}, x)),
    st.integers(0, 3).map(lambda x: ({"loss": [[x], [x]]}, x)),
    st.just(({"loss": None}, math.nan)),
    st.sampled_from([None, [1], {"other": 0}, {"loss": "0"}, {"loss": [0, 1]}, {"loss": []}]).map(
        lambda x: (x, UNRANKED)
    ),
)
runs = st.dictionaries(
    st.integers(0, 24), st.tuples(st.sampled_from([True, True, False]), metrics), max_size=12
)
counts = st.none() | st.integers(1, 4)
flags = st.builds(
    Options,
    max_num_checkpoints_to_keep=counts,
    checkpoint_keep_period=st.none() | st.integers(2, 7),
    checkpoint_keep_best=counts,
    checkpoint_best_mode=st.sampled_from(["min", "max"]),
)


def kept(options, run):
    """Of our own steps."""
    steps = {
        x: Step(str(x), ours, StepInfo(metrics=stored)) for x, (ours, (stored, _)) in sorted(run.items())
    }
    keep = retention.by_flags(options)
    staying = set(keep(steps) if keep else steps)
    others = {number for number, step in steps.items() if not step.ours}
    assert staying >= others
    return staying - others


def stays(options, values, step):
    newest, period = options.max_num_checkpoints_to_keep, options.checkpoint_keep_period
    best, own = options.checkpoint_keep_best, values[step]
    if not (newest or period or best) or sum(other > step for other in values) < (newest or 1):
        return True
    if (period and step % period == 0) or (best and own is UNRANKED):
        return True
    if not best or not math.isfinite(own):
        return False
    rivals = {other: x for other, x in values.items() if x is not UNRANKED and math.isfinite(x)}
    is_better = (lambda x: x < own) if options.checkpoint_best_mode == "min" else (lambda x: x > own)
    return sum(is_better(x) or (x == own and other > step) for other, x in rivals.items()) < best


@settings(max_examples=300)
@given(flags, runs)
def test_the_flags_keep_what_the_model_keeps_whether_applied_once_or_after_each_save(options, run):
    values = {step: value for step, (ours, (_, value)) in run.items() if ours}
    expected = {step for step in values if stays(options, values, step)}
    assert kept(options, run) == expected

    present = {}
    for step in sorted(run):
        present[step] = run[step]
        staying = kept(options, present)
        present = {x: entry for x, entry in present.items() if x in staying or not entry[0]}
    assert present.keys() & values.keys() == expected

    if (bound := retention.most_kept(options)) and UNRANKED not in values.values():
        assert len(expected) <= bound
