"""--dist-train beside the best uniform Megatron layout on two ranks, with real computation.

Each sub-model's cost is measured alone and given to the planner. Its choice is then run, and so is
the placement with a rank for each sub-model, to compare both with their predictions. The machine's
speed drifts, so the runs and the measurement of costs take turns, and medians count.
"""

import sys
import tempfile
import time
from dataclasses import replace
from functools import partial
from pathlib import Path
from statistics import fmean, median

import workloads

from mindspeed_ext.local_ranks import run_ranks
from mindspeed_ext.plan.auto import files
from mindspeed_ext.plan.auto.prediction import predict
from mindspeed_ext.plan.auto.search import search
from mindspeed_ext.plan.plan_forecast import describe

SCALE, TURNS = workloads.SMALL, 5
#: (TP, PP, layers of the language model on the first stage, micro-batch size)
UNIFORM = [
    (1, 1, None, 1),
    (1, 1, None, 2),
    (1, 1, None, 4),
    (2, 1, None, 2),
    (1, 2, 1, 1),
    (1, 2, 2, 1),
]


def part(name: str, args: dict, degrees: dict):
    """This rank's stage of the ViT or the GPT."""
    from megatron.core import parallel_state, tensor_parallel

    from mindspeed_ext.demo import captioner
    from mindspeed_ext.parity import Job, model

    shape = {key: value for key, value in args.items() if key not in ("seq_length", "swiglu")}
    for end in ("first", "last"):
        shape[f"num_layers_in_{end}_pipeline_stage"] = shape.pop(
            f"decoder_{end}_pipeline_num_layers", None
        )
    shape |= {"num_query_groups": 4, "kv_channels": 64, "calculate_per_token_loss": True}
    config = model.transformer_config(Job(model=shape, layout=degrees))
    tensor_parallel.model_parallel_cuda_manual_seed(1)
    stage = parallel_state.get_pipeline_model_parallel_rank()
    ends = stage == 0, stage == config.pipeline_model_parallel_size - 1
    if name == "vit":
        return captioner.ViT(config, *ends, args["seq_length"])
    return captioner.gpt(config, SCALE["vocab_size"], args["seq_length"], *ends)


def wrapped(parts: dict):
    """The model with Megatron's DDP, and its distributed optimizer."""
    from megatron.core import distributed
    from megatron.core.enums import ModelType
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    from mindspeed_ext.demo import captioner

    chunk, sharded = captioner.Captioner(parts), {"use_distributed_optimizer": True}
    chunk.model_type = ModelType.encoder_or_decoder
    chunk.config.finalize_model_grads_func = distributed.finalize_model_grads
    ddp = distributed.DistributedDataParallelConfig(**sharded)
    model = distributed.DistributedDataParallel(chunk.config, ddp, chunk)
    return model, get_megatron_optimizer(OptimizerConfig(lr=1e-4, **sharded), [model])


def batch_of(problem, counts: list) -> dict:
    import torch

    vit, gpt = (model.args["seq_length"] for model in problem.config.models)
    text = torch.randint(SCALE["vocab_size"], [len(counts), gpt])
    images = torch.ones(len(counts), max(workloads.IMAGES), vit, 16)
    return {"vit": (images, torch.tensor(counts)), "tokens": text, "labels": text}


def timed(problem, models: list, optimizer, shares, steps: list) -> list[float]:
    """The seconds of each of `steps`, after the heaviest has run once to warm up."""
    import torch
    import torch.distributed as dist
    from megatron.core.pipeline_parallel import get_forward_backward_func

    def forward(microbatches, model):
        losses = model(batch_of(problem, next(microbatches)))
        return losses, lambda losses: (losses.sum(), torch.tensor(losses.numel()).int(), {})

    def step(counts: list) -> float:
        dist.barrier()
        start = time.perf_counter()
        own = [[[counts[at] for at in batch] for batch in share] for share in shares(counts)]
        for model in models:
            model.zero_grad_buffer()
        optimizer.zero_grad()
        get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=list(map(iter, own)),
            model=models,
            num_microbatches=len(own[-1]),
            seq_length=SCALE["gpt"]["seq_length"],
            micro_batch_size=len(own[-1][0]),
        )
        optimizer.step()
        dist.barrier()
        return time.perf_counter() - start

    step(max((units["vit"] for units in steps), key=sum))
    return [step(units["vit"]) for units in steps]


def run_uniform(problem, layout: tuple, steps: int) -> list[float]:
    from megatron.core import parallel_state

    from mindspeed_ext.dist_train.batches import Cut

    (tp, pp, first, size), (vit, gpt) = layout, problem.config.models
    parallel_state.initialize_model_parallel(tp, pp)
    degrees, parts = {"tensor_model_parallel_size": tp}, {}
    if parallel_state.get_pipeline_model_parallel_rank() == 0:
        parts["vit"] = part("vit", vit.args, degrees)
    args = gpt.args | {"decoder_first_pipeline_num_layers": first}
    parts["gpt"] = part("gpt", args, degrees | {"pipeline_model_parallel_size": pp})
    model, optimizer = wrapped(parts)
    cut = Cut(parallel_state.get_data_parallel_world_size(), 1, size)
    own = cut.of(list(range(problem.global_batch_size)), parallel_state.get_data_parallel_rank())
    return timed(problem, [model], optimizer, lambda _: [own], problem.steps[:steps])


def run_ours(problem, path: str, size: int) -> list[float]:
    from megatron.core import parallel_state

    from mindspeed_ext import dist_train, megatron_adaptor

    megatron_adaptor.configure(dist_train=True, dist_train_config=path)
    parallel_state.initialize_model_parallel()
    models = []
    for name in dist_train.get_local_names():
        with dist_train.use(name):
            own = dist_train.get_dist_model_config()
            model, optimizer = wrapped({name: part(name, own.args, own.degrees)})
            models.append(model)

    def shares(counts: list):
        for name in dist_train.get_local_names():
            with dist_train.use(name):
                share = dist_train.get_samples(len(counts), size, counts, keep_whole=())
            yield share

    return timed(problem, models, optimizer, shares, problem.steps)


def median_of(call, repeats: int = 5) -> tuple[float, ...]:
    """`call` is a generator. The median milliseconds that each stretch takes the slower rank."""
    import torch
    import torch.distributed as dist

    def stretches():
        dist.barrier()
        start = time.perf_counter()
        for _ in call():
            yield (now := time.perf_counter()) - start
            start = now

    runs = torch.tensor([list(stretches()) for _ in range(repeats)])
    dist.all_reduce(runs, dist.ReduceOp.MAX)  # a step, too, waits for the slower
    return tuple((1e3 * runs.median(0).values).tolist())


def measure(problem) -> tuple[dict, dict]:
    """Each sub-model's `cost`, and the machine's rates, with both ranks at work."""
    import torch
    import torch.distributed as dist
    from megatron.core import parallel_state

    parallel_state.initialize_model_parallel()
    large, small = torch.ones(2**21), torch.ones(2)
    (sent,), (latency,) = (median_of(lambda t=t: [dist.all_reduce(t)]) for t in (large, small))
    rates = {"node_bandwidth": large.nbytes / sent * 1e3, "latency": latency / 2e3}
    return {
        model.name: measure_one(problem, model, sent / large.numel())
        for model in problem.config.models
    }, rates


def measure_one(problem, own, reduce_ms: float) -> dict:
    model, optimizer = wrapped({own.name: part(own.name, own.args, {})})
    few, many = (2, 24) if own.name == "vit" else (1, 4)  # about the range of a microbatch

    def passes(units: int):
        output = model(batch_of(problem, [int(own.name == "vit")] * units))  # one unit a sample
        yield
        getattr(output, "tensor", output).sum().backward()
        yield

    def update():
        model.finish_grad_sync()
        optimizer.step()
        model.zero_grad_buffer()
        yield

    short, long = (median_of(lambda n=n: passes(n)) for n in (few, many))
    forward, backward = ((b - a) / (many - few) for a, b in zip(short, long, strict=True))
    parameters = sum(weight.numel() for weight in model.parameters())
    return {
        "forward_ms": forward,
        "backward_ms": backward,
        "overhead_ms": max(sum(short) - few * (forward + backward), 0),
        # Each of the two ranks updates half. The planner adds an all-reduce's worth of traffic.
        "update_ms": 2 * max(median_of(update)[0] - parameters * reduce_ms, 0),
    }


def measured(problem):
    costs, rates = run_ranks(measure, 2, problem)[0]
    models = tuple(replace(m, cost=m.cost | costs[m.name]) for m in problem.config.models)
    config, machine = replace(problem.config, models=models), replace(problem.machine, **rates)
    return replace(problem, config=config, machine=machine)


def turn(runs: dict) -> dict:
    return {key: run_ranks(run, 2)[0] for key, run in runs.items()}


def best_uniform(problem) -> tuple:
    """All layouts run one step, and the best three run every step."""
    layouts = UNIFORM
    for steps, kept in ((1, 3), (len(problem.steps), 1)):
        times = turn({one: partial(run_uniform, problem, one, steps) for one in layouts})
        layouts = sorted(times, key=lambda one: sum(times[one]))[:kept]
    return layouts[0]


def compare(weight: str, folder: str) -> None:
    problem = measured(workloads.problem(SCALE, weight))
    tp, pp, _, size = layout = best_uniform(problem)
    runs = {"uniform": partial(run_uniform, problem, layout, len(problem.steps))}
    apart = replace(problem, pinned=dict.fromkeys(problem.pinned, frozenset({"world_size"})))
    plans = {"ours": search(problem).best, "a rank each": search(apart).best}
    for side, plan in plans.items():
        (path := Path(folder, f"{side}.yaml")).write_text(files.text(plan, ""))
        runs[side] = partial(run_ours, problem, str(path), plan.micro_batch_size)
    turns, problems = zip(*((turn(runs), measured(problem)) for _ in range(TURNS)), strict=True)
    typical = sorted(problems, key=lambda one: one.ideal)[TURNS // 2]
    cells = {"uniform": f"TP {tp} x PP {pp} x DP {2 // tp // pp}; micro-batch size {size} | "}
    for side, plan in plans.items():
        cells[side] = f"{describe(plan)} | {predict(typical, plan.schedule).step_time * 1e3:.0f}"
    times = {side: fmean(map(median, zip(*(t[side] for t in turns), strict=True))) for side in runs}
    for side, seconds in times.items():
        ratios = f"{times['uniform'] / seconds:.2f}x | {seconds / typical.ideal:.2f}"
        print(f"| {weight} | {side} | {cells[side]} | {seconds * 1e3:.0f} | {ratios} |", flush=True)


def main() -> None:
    print("| Encoder | Side | Layout | Predicted, ms | Run, ms | Speed-up | Run / ideal |")
    print("|---|---|---|--:|--:|--:|--:|")
    with tempfile.TemporaryDirectory() as folder:
        for weight in sys.argv[1:] or SCALE["encoders"]:
            compare(weight, folder)


if __name__ == "__main__":
    main()
