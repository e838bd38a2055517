"""The loader on real ranks: Megatron's groups, sub-models and the training loop."""

from functools import partial
from itertools import islice

import pytest
import torch

from mindspeed_ext.errors import ConfigError
from tests.checkpoints.loop import assert_identical, pretrain, wrap
from tests.data.test_loader import Noisy, joined
from tests.ranks import RankError, run_ranks
from tests.training.conftest import corpus  # noqa: F401
from tests.training.launch import needs_script

SUB_MODELS = "model_config: [{name: vit, world_size: 3}, {name: gpt, world_size: 2}]"


class Costly(Noisy):
    def sample_cost(self, index):
        return index**2


def read_under_each_layout(config):
    from megatron.core import parallel_state

    from mindspeed_ext import dist_train, megatron_adaptor
    from mindspeed_ext.data import prepare_dataloader

    def epoch(batch_size, **options):
        return list(prepare_dataloader(Noisy(23), batch_size, True, collate_fn=list, **options))

    with pytest.raises(ConfigError, match="initialize_model_parallel"):
        epoch(2)
    read = {"group": epoch(2, process_group=torch.distributed.group.WORLD)}
    megatron_adaptor.configure(dist_train=True, dist_train_config=str(config))
    parallel_state.initialize_model_parallel()
    size = dist_train.get_micro_batch_size(3)
    stream = prepare_dataloader(Costly(23), size, True, collate_fn=list).stream_from(0)
    balanced = list(islice(stream.balance(12, 3, keep_whole=[]), 2))
    return read | {"sub-model": epoch(size), "balanced": balanced}


@pytest.mark.lane
def test_sub_models_with_different_dp_get_the_same_samples(tmp_path):
    (config := tmp_path / "models.yaml").write_text(SUB_MODELS)
    ranks = run_ranks(read_under_each_layout, 5, config)
    vit, gpt = ([rank["sub-model"] for rank in part] for part in (ranks[:3], ranks[3:]))
    assert [{len(batch) for batch in part[0]} for part in (vit, gpt)] == [{2}, {3}]
    assert joined(vit) == joined(gpt)
    for samples in (joined(vit), joined([rank["group"] for rank in ranks])):
        assert sorted(sample[0] for sample in samples[:23]) == list(range(23))
    balanced = [joined([rank["balanced"] for rank in part]) for part in (ranks[:3], ranks[3:])]
    assert balanced[0] == balanced[1] != joined(vit)[:12]
    assert sorted(balanced[0]) == sorted(joined(vit)[:12])


def read_on_shared_ranks(config):
    from megatron.core import parallel_state

    from mindspeed_ext import dist_train, megatron_adaptor
    from mindspeed_ext.data import prepare_dataloader

    megatron_adaptor.configure(dist_train=True, dist_train_config=str(config))
    parallel_state.initialize_model_parallel()
    read = {}
    for name in dist_train.get_local_names():
        with dist_train.use(name):
            size = dist_train.get_micro_batch_size(1)
            loader = prepare_dataloader(Noisy(5), size, True, collate_fn=list)
            with pytest.raises(ConfigError, match="stream_from"):
                iter(loader)
            read[name] = list(islice(loader.stream_from(2), 8))
    return read


def test_a_sub_model_that_shares_ranks_gets_its_owners_samples(tmp_path):
    host = "{name: gpt, world_size: 2, tensor_model_parallel_size: 2}"
    (config := tmp_path / "models.yaml").write_text(
        f"model_config: [{{name: vit, shares: gpt}}, {host}]"
    )
    ranks = run_ranks(read_on_shared_ranks, 2, config)
    assert ranks[0]["gpt"] == ranks[1]["gpt"]
    assert joined([rank["vit"] for rank in ranks], 4) == joined([ranks[0]["gpt"]])


def read_with_tp_and_cp():
    from megatron.core import parallel_state

    from mindspeed_ext.data import prepare_dataloader

    read = []
    for sizes in ({"tensor_model_parallel_size": 2}, {"context_parallel_size": 2}):
        parallel_state.initialize_model_parallel(**sizes)
        torch.manual_seed(torch.distributed.get_rank())
        read.append(list(prepare_dataloader(Noisy(12), 2, shuffle=True, collate_fn=list)))
        parallel_state.destroy_model_parallel()
    return read


def test_tp_and_cp_peers_get_the_same_samples():
    ranks = run_ranks(read_with_tp_and_cp, 4)
    assert ranks[0] == ranks[1] != ranks[2] == ranks[3]
    assert ranks[0][0] == ranks[0][1]
    assert sorted(sample[0] for sample in joined([ranks[0][0], ranks[2][0]])) == list(range(12))


class Masked(torch.utils.data.Subset):
    """Hides random tokens from the loss, so that the weights depend on the workers' draws."""

    def __getitems__(self, indices):
        samples = super().__getitems__(indices)
        return [{**sample, "loss_mask": (torch.rand(32) > 0.3).float()} for sample in samples]


def provide_loaders(batch_size=2, **options):
    from mindspeed_ext.data import prepare_dataloader

    def provide(original, *args, **kwargs):
        train, *_ = original(*args, **kwargs)
        loader = prepare_dataloader(Masked(train, range(19)), batch_size, shuffle=True, **options)
        return loader, None, None

    wrap("megatron.training.training.build_train_valid_test_datasets", provide)


@needs_script
def test_pretrain_resumes_from_its_consumed_samples(tmp_path, corpus):  # noqa: F811
    flags = "--dataloader-type external"
    whole = pretrain(tmp_path / "whole", corpus, flags, 1, provide_loaders)
    flags += f" --save {tmp_path} --load {tmp_path} --save-interval 4 --exit-interval 4"
    with_workers = partial(provide_loaders, num_workers=2)
    pretrain(tmp_path / "first", corpus, flags, 1, with_workers)
    resumed = pretrain(tmp_path / "second", corpus, flags, 1, with_workers)
    assert list(resumed[0].losses) == [5, 6]
    assert_identical(resumed, whole)
    with pytest.raises(RankError, match="batch_size 3, but Megatron counts"):
        pretrain(tmp_path / "wrong", corpus, "", 1, partial(provide_loaders, 3))
