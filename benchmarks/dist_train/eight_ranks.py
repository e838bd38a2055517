"""--dist-train beside the best uniform layout on 8 ranks. SIMULATED: waits replace computation.

Schedules, process groups and pipeline and boundary transfers are real: ours on one side and
Megatron's on the other. Each pass waits for what the cost model gives it. The ranks mostly
sleep, so all six runs go at once.
"""

import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import uniform
import workloads

from mindspeed_ext.local_ranks import run_ranks
from mindspeed_ext.plan.auto import files, stages
from mindspeed_ext.plan.auto.search import search
from mindspeed_ext.plan.plan_forecast import describe

RUNS = 2 * len(workloads.LARGE["encoders"])
#: A sample between stages is 64 KB, which takes gloo about as long as 32 MB take at 100 GB/s.
TOKENS, HIDDEN = 64, 256
#: The model that this rank ran last.
latest = [None]


def waiting_model(costs: dict, degrees: dict):
    """One stage, with the costs of its parts by name."""
    import torch
    import torch.distributed as dist
    from megatron.core import parallel_state
    from megatron.core.enums import ModelType
    from megatron.core.transformer import TransformerConfig

    def wait(seconds: float) -> None:
        group = parallel_state.get_tensor_model_parallel_group()
        if group.size() > 1 and latest[-1] is not model:
            dist.barrier(group)  # TP ranks go in step, but may come from different work
        latest[-1] = model
        time.sleep(seconds * model.clock)

    class Pass(torch.autograd.Function):
        @staticmethod
        def forward(context, tensor, units):
            context.units = units
            wait(sum(cost.forward * units[name] for name, cost in costs.items()))
            return tensor.clone()

        @staticmethod
        def backward(context, gradient):
            wait(sum(cost.backward * context.units[name] for name, cost in costs.items()))
            return gradient, None

    class Waiting(torch.nn.Module):
        model_type, clock = ModelType.encoder_or_decoder, 0

        def set_input_tensor(self, tensors):
            self.received = tensors[0]

        def forward(self, tensor, units):
            return Pass.apply(tensor if self.received is None else self.received, units)

    def reduce(*_, **__) -> None:
        dist.barrier(parallel_state.get_data_parallel_group())
        time.sleep(sum(cost.reduce for cost in costs.values()) * model.clock)

    model = Waiting()
    model.update = sum(cost.update for cost in costs.values())
    model.config = TransformerConfig(
        num_layers=8,
        hidden_size=HIDDEN,
        num_attention_heads=8,
        pipeline_dtype=torch.float32,
        finalize_model_grads_func=reduce,
        **degrees,
    )
    return model


def meet(folder: Path) -> None:
    """Wait until the ranks of all runs are ready, so that none starts up while another is timed."""
    (folder / f"{os.getpid()}.ready").touch()
    deadline = time.monotonic() + 200
    while len(list(folder.glob("*.ready"))) < RUNS * workloads.LARGE["world_size"]:
        if time.monotonic() > deadline:
            raise TimeoutError("another run did not start")
        time.sleep(0.5)


def timed(problem, folder: Path, models: list, shares) -> float:
    """The seconds of a step. `shares(units)` gives the microbatches of each of `models`."""
    import torch
    import torch.distributed as dist
    from megatron.core.pipeline_parallel import get_forward_backward_func

    from mindspeed_ext import dist_train

    def forward(microbatches, model):
        samples = next(microbatches)
        counts = {name: sum(listed[at] for at in samples) for name, listed in units.items()}
        tensor = torch.zeros(TOKENS, len(samples), HIDDEN, requires_grad=True)
        if dist_train.state.is_on():
            tensor = sum(dist_train.get_inputs().values(), tensor)
        return model(tensor, counts), lambda output: (output.sum(), {})

    for steps, clock in ((problem.steps[:1], 0), (problem.steps, 1)):
        if clock:
            meet(folder)
        for model in models:
            model.clock = clock
        dist.barrier()
        start = time.perf_counter()
        for units in steps:
            own = shares(units)
            get_forward_backward_func()(
                forward_step_func=forward,
                data_iterator=list(map(iter, own)),
                model=models,
                num_microbatches=len(own[-1]),
                seq_length=TOKENS,
                micro_batch_size=len(own[-1][0]),
            )
            dist.barrier()  # the gradient norm
            time.sleep(sum(model.update for model in models) * clock)
        dist.barrier()
    return (time.perf_counter() - start) / len(problem.steps)


def run_uniform(problem, folder: Path, layout) -> float:
    from megatron.core import parallel_state

    from mindspeed_ext.dist_train.batches import Cut

    pp = len(layout.layers)
    degrees = {"tensor_model_parallel_size": layout.tp, "pipeline_model_parallel_size": pp}
    parallel_state.initialize_model_parallel(**degrees)
    costs = uniform.stage_costs(problem, layout)[parallel_state.get_pipeline_model_parallel_rank()]
    cut = Cut(parallel_state.get_data_parallel_world_size(), 1, layout.size)
    own = cut.of(list(range(problem.global_batch_size)), parallel_state.get_data_parallel_rank())
    return timed(problem, folder, [waiting_model(costs, degrees)], lambda units: [own])


def run_ours(problem, folder: Path, path: str, size: int) -> float:
    from megatron.core import parallel_state

    from mindspeed_ext import dist_train, megatron_adaptor

    megatron_adaptor.configure(dist_train=True, dist_train_config=path)
    parallel_state.initialize_model_parallel()

    def of_each(make) -> list:
        made = []
        for name in dist_train.get_local_names():
            with dist_train.use(name):
                made.append(make(dist_train.get_dist_model_config()))
        return made

    def build(own):
        costs = stages.stage_costs(own, problem.costs[own.name], problem.machine)
        stage = parallel_state.get_pipeline_model_parallel_rank()
        return waiting_model({own.name: costs[stage]}, own.degrees)

    def shares(units: dict) -> list:
        batch = problem.global_batch_size, size, units["vit"]
        return of_each(lambda own: dist_train.get_samples(*batch, keep_whole=()))

    return timed(problem, folder, of_each(build), shares)


def start(pool, folder: Path, weight: str) -> list[tuple]:
    """For each side: its name, layout, predicted seconds and bytes, ideal seconds, and its run."""
    problem = workloads.problem(workloads.LARGE, weight)
    (layout, *expected), plan = uniform.best(problem), search(problem).best
    ranks, ideal = problem.world_size, problem.ideal  # cached before a thread pickles the problem
    (path := folder / f"{weight}.yaml").write_text(files.text(plan, ""))
    theirs = pool.submit(run_ranks, run_uniform, ranks, problem, folder, layout)
    ours = pool.submit(
        run_ranks, run_ours, ranks, problem, folder, str(path), plan.micro_batch_size
    )
    return [
        ("uniform", layout.describe(ranks), *expected, ideal, theirs),
        ("ours", describe(plan), plan.step_time, max(plan.memory), ideal, ours),
    ]


def main() -> None:
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(RUNS) as pool:
        runs = {weight: start(pool, Path(folder), weight) for weight in workloads.LARGE["encoders"]}
    print("| Encoder | Side | Layout | GB | Predicted, s | Simulated, s | Speed-up | Run / ideal |")
    print("|---|---|---|--:|--:|--:|--:|--:|")
    for weight, sides in runs.items():
        for side, text, predicted, memory, ideal, run in sides:
            seconds, theirs = run.result()[0], sides[0][-1].result()[0]
            figures = f"{memory / 2**30:.0f} | {predicted:.2f} | {seconds:.2f}"
            ratios = f"{theirs / seconds:.2f}x | {seconds / ideal:.2f}"
            print(f"| {weight} | {side} | {text} | {figures} | {ratios} |")


if __name__ == "__main__":
    main()
