"""Compute HCCL buffer memory per rank for three jobs: HCCL's default, MindSpeed's rules, ours.

Arithmetic only; nothing is measured on a device.
"""

from math import ceil
from statistics import geometric_mean
from typing import NamedTuple

from mindspeed_ext.hccl.buffers import MB, default_mb
from mindspeed_ext.hccl.job import JobShape
from mindspeed_ext.plan import plan_args, plan_model
from mindspeed_ext.process_groups.layout import Layout

_SHARED = """
    --world-size 64 --num-layers 32 --hidden-size 4096 --num-attention-heads 32 --swiglu --bf16
    --micro-batch-size 1 --untie-embeddings-and-output-weights --sequence-parallel
    --use-distributed-optimizer --save checkpoints --hccl-group-buffer-adaptive
"""
_GQA = "--group-query-attention --num-query-groups 8 --ffn-hidden-size 14336"
JOBS = {
    "dense 7B": """
        --seq-length 4096 --ffn-hidden-size 11008 --vocab-size 32000
        --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2
    """,
    "Mixtral 8x7B": f"""
        {_GQA} --seq-length 4096 --vocab-size 32000 --num-experts 8 --moe-router-topk 2
        --moe-token-dispatcher-type alltoall --expert-model-parallel-size 4
        --tensor-model-parallel-size 2 --pipeline-model-parallel-size 4
    """,
    "8B at 64k tokens": f"""
        {_GQA} --seq-length 65536 --vocab-size 128256 --no-create-attention-mask-in-dataloader
        --tensor-model-parallel-size 4 --context-parallel-size 8
    """,
}
#: `plan` counts the groups of every release. These jobs count those that 0.21's loop uses.
SILENT = {"dp"}


class Memory(NamedTuple):
    default: int
    mindspeed: int
    ours: int


def mindspeed_mb(layout: Layout, job: JobShape) -> dict[str, int]:
    """Its adaptive sizes with ring attention. Other groups keep HCCL's default, the expert groups
    among them: it sizes those under names that Megatron never asks for.
    """

    def size(elements: float) -> int:
        return 2 * ceil(elements / MB)

    hidden = job.seq_length * job.micro_batch_size * job.hidden_size / layout.cp
    heads = (job.num_query_groups if job.group_query_attention else 1) / job.num_attention_heads
    return {
        "tp": size(hidden) * (1 if job.sequence_parallel else 2),
        "pp": size(hidden / layout.tp if job.sequence_parallel else hidden),
        "cp": 2 * size(hidden * heads / layout.tp),
        "mp": 10,
        "tp_cp": 10,
    }


def compare(flags: str) -> Memory:
    args, passed_over = plan_args.parse(f"{_SHARED} {flags}".split())
    plan = plan_model.build(args, passed_over)
    rows = [row for row in plan.rows if row.memory_mb and row.name not in SILENT]
    theirs = mindspeed_mb(plan.layout, JobShape.from_args(args))
    return Memory(
        default=2 * default_mb() * len(rows),
        mindspeed=2 * sum(theirs.get(row.name, default_mb()) for row in rows),
        ours=sum(row.memory_mb for row in rows),
    )


def mean_ratio(jobs: list[Memory]) -> float:
    return geometric_mean(job.ours / job.mindspeed for job in jobs)


def main() -> None:
    jobs = {name: compare(flags) for name, flags in JOBS.items()}
    print(f"{'MB per rank':<18}{'default':>9}{'MindSpeed':>11}{'ours':>7}{'ratio':>7}")
    for name, (default, mindspeed, ours) in jobs.items():
        print(f"{name:<18}{default:>9}{mindspeed:>11}{ours:>7}{ours / mindspeed:>7.2f}")
    print(f"geometric mean of the ratios: {mean_ratio(list(jobs.values())):.2f}")


if __name__ == "__main__":
    main()
