"""What Megatron's getters, and ours, answer on each rank."""

import inspect
import itertools

import pytest
import torch.distributed as dist

from tests.dist_train import configs
from tests.ranks import run_ranks

GLOBAL_RANKS = ("src_rank", "first_rank", "last_rank", "next_rank", "prev_rank", "global_ranks")


def _plain(value, first, is_rank):
    """An answer, with global ranks counted from the sub-model's first."""
    if isinstance(value, dist.ProcessGroup):
        return [rank - first for rank in dist.get_process_group_ranks(value)]
    if isinstance(value, list | tuple):
        return [_plain(item, first, is_rank) for item in value]
    if isinstance(value, int):
        return value - first if is_rank else value
    return value if isinstance(value, str) else type(value).__name__


def _walk(first):
    from megatron.core import parallel_state

    answers = {}
    for name, getter in inspect.getmembers(parallel_state, inspect.isfunction):
        if getter.__module__ != parallel_state.__name__ or not name.startswith(("get_", "is_")):
            continue
        parameters = inspect.signature(getter).parameters.values()
        if any(p.default is p.empty for p in parameters):
            continue
        switches = [p.name for p in parameters if isinstance(p.default, bool)]
        for values in itertools.product([False, True], repeat=len(switches)):
            try:
                answer = getter(**dict(zip(switches, values, strict=True)))
            except (AssertionError, KeyError, RuntimeError) as error:
                answer = error
            answers[name, values] = _plain(answer, first, name.endswith(GLOBAL_RANKS))
    return answers


def _alone(layouts):
    from megatron.core import parallel_state

    found = []
    for degrees in layouts:
        parallel_state.initialize_model_parallel(**degrees)
        found.append(_walk(0))
        parallel_state.destroy_model_parallel()
    return found


def _together(path):
    from megatron.core import parallel_state

    from mindspeed_ext import dist_train, megatron_adaptor
    from mindspeed_ext.patches.process_groups import state as groups

    megatron_adaptor.configure(dist_train=True, dist_train_config=path)
    parallel_state.initialize_model_parallel()
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel()
    own = dist_train.get_dist_model_config()
    stages = dist_train.is_pipeline_first_stage, dist_train.is_pipeline_last_stage
    ours = {
        "in": [name for name in "abc" if dist_train.is_in_subworld(name)],
        "frozen": dist_train.is_forward_only_model(),
        "stage": [ask(is_global) for is_global in (False, True) for ask in stages],
        "buffer": groups.current.config.hccl("tp").get("hccl_buffer_size"),
        "world": dist.get_process_group_ranks(dist_train.get_subworld_group()),
    }
    return _walk(2 * own.model_index), ours


@pytest.mark.lane
def test_every_getter_answers_as_if_the_sub_model_were_alone(tmp_path):
    words = "a:2,cp2,frozen b:2,tp2,ep2,etp1 c:2,pp2"
    path = configs.write(tmp_path, words, b={"hccl": {"tp": {"hccl_buffer_size": 7}}})
    walked, ours = zip(*run_ranks(_together, 6, path, timeout=100), strict=True)
    degrees = [{k: v for k, v in e.items() if "parallel" in k} for e in configs.entries(words)]
    as_default_group = run_ranks(
        _alone, 2, degrees[::-1], timeout=100
    )  # 0.12 keeps a list from PP 1
    for rank, answers in enumerate(walked):
        assert len(answers) > 60
        assert answers == as_default_group[rank % 2][2 - rank // 2]
    column = {key: [answers[key] for answers in ours] for key in ours[0]}
    assert column["in"] == [[name] for name in "aabbcc"]
    assert column["frozen"] == [True] * 2 + [False] * 4
    assert column["buffer"] == [None, None, 7, 7, None, None]
    assert column["world"][::2] == [[0, 1], [2, 3], [4, 5]]
    stages = ["".join(str(int(flag)) for flag in flags) for flags in column["stage"]]
    assert stages == ["1110", "1110", "1100", "1100", "1000", "0101"]


def _refusals(path):
    from megatron.core import parallel_state

    from mindspeed_ext import dist_train, megatron_adaptor
    from mindspeed_ext.errors import ConfigError

    with pytest.raises(ConfigError, match="needs --dist-train"):
        dist_train.is_in_subworld("a")
    megatron_adaptor.configure(dist_train=True, dist_train_config=path)
    with pytest.raises(ConfigError, match="no sub-model 'z'; it has a, b"):
        dist_train.is_in_subworld("z")
    with pytest.raises(ConfigError, match="virtual_pipeline"):
        parallel_state.initialize_model_parallel(virtual_pipeline_model_parallel_size=2)
    with pytest.raises(ConfigError, match="size is 1, but initialize_model_parallel was given 2"):
        parallel_state.initialize_model_parallel(2)
    assert not parallel_state.model_parallel_is_initialized()


def test_bad_calls_are_refused_on_every_rank(tmp_path):
    run_ranks(_refusals, 2, configs.write(tmp_path, "a:1 b:1"), timeout=60)
