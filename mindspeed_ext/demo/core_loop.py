"""Run the demo on megatron.core's schedule, for the releases that `pretrain_gpt.py` cannot use."""

from collections.abc import Callable
from typing import Any

from mindspeed_ext.demo import corpus, job
from mindspeed_ext.local_ranks import run_ranks, send_message


def train(text: bytes, steps: int, ranks: int, report: Callable[[float], None]) -> None:
    run_ranks(_train_rank, ranks, text, steps, on_message=report)


def _train_rank(text: bytes, steps: int) -> None:
    import torch

    from mindspeed_ext.parity import Job
    from mindspeed_ext.parity.trainer import Trainer

    tokens = torch.frombuffer(bytearray(text), dtype=torch.uint8)
    windows = tokens.unfold(0, job.SEQ_LENGTH + 1, 1)

    class TextTrainer(Trainer):
        learning_rate = job.LEARNING_RATE

        def sample(self, generator: torch.Generator) -> Any:
            starts = torch.randint(len(windows), (job.MICRO_BATCH_SIZE,), generator=generator)
            return windows[starts].long()

    ranks = torch.distributed.get_world_size()
    trainer = TextTrainer(
        Job(
            model={**job.MODEL, "num_moe_experts": job.EXPERTS},
            layout={"expert_model_parallel_size": ranks},
            microbatches=ranks,
            micro_batch_size=job.MICRO_BATCH_SIZE,
            seq_length=job.SEQ_LENGTH,
            vocab_size=corpus.VOCAB_SIZE,
        )
    )
    for number in range(steps):
        losses = trainer.forward_backward(number)
        trainer.optimizer.step()
        if 0 in losses:
            send_message(losses[0])
