"""The order of actions, on random graphs."""

from collections import deque
from itertools import accumulate

from hypothesis import given
from hypothesis import strategies as st

from mindspeed_ext.dist_train.batches import Batches
from mindspeed_ext.dist_train.config import Config, SubModel
from mindspeed_ext.dist_train.placement import Edge, Placement, Stage
from mindspeed_ext.dist_train.schedule import Schedule


@st.composite
def schedules(draw, plain=False):
    """`plain`: no sub-model shares ranks or has replica sets."""
    count, entries = draw(st.integers(1, 4)), []
    for index in range(count):
        inputs = [entry for entry in entries if draw(st.booleans())]
        if index == count - 1:
            used = {name for entry in entries for name in entry["inputs"]}
            inputs = [entry for entry in entries if entry in inputs or entry["name"] not in used]
        frozen = all(entry["forward_only"] for entry in inputs) and draw(st.booleans())
        pp = draw(st.integers(1, 3))
        dp = 1 if plain or index == count - 1 else draw(st.integers(1, 3))
        entry = {"name": f"m{index}", "model_index": index, "world_size": pp * dp, "span": dp}
        entry |= {"pipeline_model_parallel_size": pp, "forward_only": frozen}
        entries.append(entry | {"inputs": tuple(other["name"] for other in inputs)})
    for at in reversed(range(0 if plain else count - 1)):
        if owner := draw(
            st.sampled_from([None, *(e for e in entries[at + 1 :] if "shares" not in e)])
        ):
            size = owner["world_size"]
            pp = draw(st.sampled_from([n for n in (1, 2, 3) if size % n == 0]))
            entries[at] |= {"shares": owner["name"], "world_size": size, "span": None}
            entries[at] |= {
                "pipeline_model_parallel_size": pp,
                "run_ahead": draw(st.integers(1, 3)),
            }
    config = Config("", tuple(SubModel(**entry) for entry in entries))
    batches = Batches.of(Placement.of(config, config.ranks(config.last).stop, {}), 1)
    microbatches = batches.multiple * draw(st.integers(1, max(1, 9 // batches.multiple)))
    return Schedule(batches, microbatches, draw(st.booleans()))


def by_rank(schedule):
    config = schedule.batches.placement.config
    return [schedule.of_rank(rank) for rank in range(config.ranks(config.last).stop)]


@given(schedules())
def test_no_deadlock_when_every_message_blocks_both_ends(schedule):
    queues, parties = list(map(deque, by_rank(schedule))), {}
    for queue in queues:
        for action in queue:
            parties.setdefault(action, []).append(queue)
    assert set(parties) == set(schedule.actions)
    while any(queues):
        heads = {queue[0] for queue in queues if queue}
        ready = [head for head in heads if all(queue[0] == head for queue in parties[head])]
        assert ready
        for queue in (queue for action in ready for queue in parties[action]):
            queue.popleft()


@given(schedules())
def test_every_action_follows_what_it_needs(schedule):
    place = {action: at for at, action in enumerate(schedule.actions)}
    for (backward, number, at), position in place.items():
        if isinstance(at, Edge):
            giver, taker = at[backward], at[not backward]
            assert place[backward, number, giver] < position < place[backward, number, taker]
        elif backward:
            assert place[False, number, at] < position


@given(schedules(plain=True))
def test_each_stage_runs_1f1b(schedule):
    placement, count = schedule.batches.placement, schedule.microbatches
    depths = {placement.stages[-1]: 0}
    for source, target in reversed(placement.edges):
        depths[source] = max(depths.get(source, 0), depths[target] + 1)
    for stage, listed in zip(placement.stages, by_rank(schedule), strict=True):
        steps = [-1 if action.backward else 1 for action in listed if action.at == stage]
        assert steps.count(1) == count
        if schedule.trains(stage.model):
            assert sum(steps) == 0
            assert max(accumulate(steps)) == min(depths[stage] + 1, count)
        else:
            assert not any(action.backward for action in listed)


def test_a_colocated_model_runs_in_bursts_that_bound_what_it_holds():
    colocated_model = SubModel("vit", 4, 0, shares="gpt", run_ahead=2)
    owner = SubModel("gpt", 4, 1, pipeline_model_parallel_size=4, inputs=("vit",))
    batches = Batches.of(Placement.of(Config("", (colocated_model, owner)), 4, {}), 1)
    for listed in by_rank(Schedule(batches, 64)):
        steps = [-1 if a.backward else 1 for a in listed if a.at == Stage("vit", 0)]
        assert steps[:8] == [1, 1, 1, 1, -1, -1, 1, 1]
        assert max(accumulate(steps)) == 4
