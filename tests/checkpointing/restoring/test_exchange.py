"""The exchange's tables, with the all-to-all carried out on paper."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.support import simulation
from MaxText.checkpointing.restoring.exchange_plan import SLOT_BYTES, ExchangePlanner, slot_width
from MaxText.checkpointing.restoring.plan import Route


@st.composite
def rounds(draw):
    count = draw(st.integers(2, 7))
    process = st.integers(0, count - 1)
    receivers = st.sets(process, min_size=1).map(lambda group: tuple(sorted(group)))
    routes = draw(st.lists(st.builds(Route, process, receivers), min_size=1, max_size=12, unique=True))
    sizes = st.dictionaries(st.integers(0, len(routes) - 1), st.integers(0, 100), min_size=1)
    return count, routes, draw(sizes)


def all_to_all(tables):
    return np.stack(tables).swapaxes(0, 1)


@given(rounds())
def test_each_receiver_gets_the_bytes_of_its_routes_and_no_others(round_):
    count, routes, sizes = round_
    random = np.random.default_rng(0)
    data = {route: random.integers(1, 256, nbytes, np.uint8) for route, nbytes in sizes.items()}
    layouts = [ExchangePlanner(routes, process, count).layout(sizes) for process in range(count)]
    read = [{r: data[r] for r in sizes if routes[r].reader == process} for process in range(count)]
    spread = all_to_all([layout.to_spread(held) for layout, held in zip(layouts, read, strict=True)])
    delivered = all_to_all([layout.to_deliver(x) for layout, x in zip(layouts, spread, strict=True)])
    for process, layout in enumerate(layouts):
        wanted = {r for r in sizes if process in routes[r].receivers} - read[process].keys()
        found = layout.received(delivered[process])
        assert {r: x.tobytes() for r, x in found.items()} == {r: data[r].tobytes() for r in wanted}


@given(st.integers(2, 4096), st.sampled_from([4, 12, 32]), st.integers(1, 2**30))
def test_a_slot_is_whole_words_on_every_lane_and_adds_little_padding(count, unit, nbytes):
    width = -(-nbytes // count)
    slot = slot_width(width, count, unit)
    assert slot % unit == 0
    assert 4 * slot <= width or count * (slot - unit) < SLOT_BYTES[0]


@pytest.mark.slow
@pytest.mark.parametrize(("mode", "most_received"), [("striped", 1.3), ("single_slice", 2.5)])
def test_llama_on_1024_gpus_takes_a_handful_of_programs_and_bounded_traffic(mode, most_received):
    plan = simulation.plan(hosts=1024, slices=128, what=mode, devices_a_host=1)
    assert plan.rounds > 10
    assert plan.programs <= 4
    assert 1 <= plan.received_over_needed <= most_received
