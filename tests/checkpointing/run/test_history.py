"""`History` beside a plain list of the saves that are on the line."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from MaxText.checkpointing.directory.step_info import StepInfo
from MaxText.checkpointing.format.manifest import Manifest
from MaxText.checkpointing.run import History, Step

EVENTS = st.sampled_from(["local"] * 3 + ["both"] * 3 + ["cut off", "go back", "delete", "release"])


def stored(branch, step, history):
    newest = history.steps.get(history.newest)
    return Manifest(
        step=step,
        time=0,
        leaves=[],
        run_id="run",
        branch=branch,
        previous_step=newest and history.newest,
        previous_identity=newest and newest.info.author,
    )


@settings(max_examples=300)
@given(st.lists(st.tuples(EVENTS, st.integers(0, 20)), max_size=15))
def test_a_local_step_counts_exactly_as_long_as_it_is_on_the_line(events):
    history, branch, step = History(), "", -1
    saved, line, deleted = [], [], set()
    for serial, (event, pick) in enumerate(events):
        if event in ("local", "both", "cut off"):
            if not history.is_growing(branch):
                history = history.branching(branch := f"branch{serial}", step)
            saved.append(local := stored(branch, step := step + 1, history))
            line.append(local)
            if event == "both":
                history = history.with_step(step, Step(str(step), True, StepInfo.of(local)))
        elif event == "go back" and line:
            step = line[pick % len(line)].step
            history = history.cut_at(step).hiding([x for x in history.steps if x > step])
            line = [x for x in line if x.step <= step]
        elif history.steps:
            number = list(history.steps)[pick % len(history.steps)]
            if event == "delete":
                is_newest = number == history.newest
                line = [x for x in line if (x.step < number if is_newest else x.step > number)]
                history, deleted = history.without(number), deleted | {number}
            else:
                history = history.releasing([number])

        assert History.decode(json.loads(json.dumps(history.encode()))) == history
        assert [x for x in saved if history.holds(x.branch, x.step)] == line
        for local in line:
            if local.step >= history.newest and local.previous_step not in deleted:
                assert history.objection_to(local) is None


def test_steps_that_were_saved_below_the_newest_keep_the_order_of_their_saves():
    history = History({x: Step(str(x), True, StepInfo()) for x in (1, 3, 5, 9)})
    assert list(history.in_order([1, 9, 3, 5]).steps) == [1, 9, 3, 5]
    assert list(history.in_order([1, 9, 3, 5]).in_order().steps) == [1, 3, 5, 9]
