"""The order of actions, on random graphs."""

from collections import deque
from itertools import accumulate

from hypothesis import given
from hypothesis import strategies as st

from mindspeed_ext.dist_train.config import Config, SubModel
from mindspeed_ext.dist_train.placement import Placement
from mindspeed_ext.dist_train.schedule import actions


@st.composite
def placements(draw):
    count, models = draw(st.integers(1, 5)), []
    for index in range(count):
        inputs = [model for model in models if draw(st.booleans())]
        if index == count - 1:
            used = {name for model in models for name in model.inputs}
            inputs = [model for model in models if model in inputs or model.name not in used]
        frozen = all(model.forward_only for model in inputs) and draw(st.booleans())
        pp, names = draw(st.integers(1, 3)), tuple(model.name for model in inputs)
        fields = {"pipeline_model_parallel_size": pp, "forward_only": frozen, "inputs": names}
        models.append(SubModel(f"m{index}", pp, index, **fields))
    return Placement.of(Config("", tuple(models)), sum(m.world_size for m in models), {})


@given(placements(), st.integers(1, 9), st.booleans())
def test_no_deadlock_when_every_message_blocks_both_ends(placement, microbatches, training):
    queues = {s: deque(actions(placement, s, microbatches, training)) for s in placement.depths}
    while any(queues.values()):
        before = sum(map(len, queues.values()))
        for stage, queue in queues.items():
            if queue:
                ends = [queues[end] for end in queue[0].edge or [stage]]
                if all(end and end[0] == queue[0] for end in ends):
                    for end in ends:
                        end.popleft()
        assert sum(map(len, queues.values())) < before


@given(placements(), st.integers(1, 9), st.booleans())
def test_each_stage_runs_1f1b_on_data_that_has_arrived(placement, microbatches, training):
    for stage, depth in placement.depths.items():
        listed = actions(placement, stage, microbatches, training)
        for at, (backward, number, edge) in enumerate(listed):
            if edge:
                is_sent = edge[backward] == stage
                assert (listed.index((backward, number, None)) < at) == is_sent
        steps = [-1 if action.backward else 1 for action in listed if not action.edge]
        assert steps.count(1) == microbatches
        if training and not placement.config.named(stage.model).forward_only:
            assert sum(steps) == 0
            assert max(accumulate(steps)) == min(depth + 1, microbatches)
        else:
            assert not any(action.backward for action in listed)
