"""How often documents and packed sequences make the host wait for an emulated NPU."""

import pytest
import torch

from mindspeed_ext import settings
from tests.npu_emulator import counts, testing
from tests.patches.fused_ops.levels import build, text


def _waits(ranks):
    from megatron.core import parallel_state, tensor_parallel
    from megatron.core.packed_seq_params import PackedSeqParams
    from megatron.core.pipeline_parallel import get_forward_backward_func

    parallel_state.initialize_model_parallel(context_parallel_size=ranks)
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    gpt = build(num_layers=3, context_parallel_size=ranks)
    tokens, labels = (x.cuda() for x in text(1, 16 // ranks))

    def step(data, model):
        loss = model(tokens, None, None, labels=labels, packed_seq_params=next(data).get("packing"))
        return loss, lambda loss: (loss.sum(), {})

    def count(batch):
        with counts.counting() as counted:
            get_forward_backward_func()(
                forward_step_func=step,
                data_iterator=iter([batch]),
                model=gpt,
                num_microbatches=1,
                seq_length=16,
                micro_batch_size=1,
            )
        return counted.total("synchronisations")

    count({})  # The first step fills caches.
    plain = count({})
    real, padded = (torch.tensor(n).int().cuda() for n in ([0, 3, 10, 12], [0, 4, 12, 16]))
    packed = count({"packing": PackedSeqParams("thd", real, real, padded, padded, 8, 8)})
    with settings.override(reset_attention_mask=True):
        documents = count({"document_ends": torch.arange(16)[None] % 5 == 2})
    return documents - plain, packed - plain


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_only_waits_fetch_the_lengths_of_a_pack(ranks):
    assert testing.run_ranks(_waits, ranks, ranks) == [(0, 2)] * ranks
