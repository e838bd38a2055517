"""Fine-tune a Hugging Face model on four Ray actors, with TP2 x DP2, as RL frameworks do.

    python examples/ray_workers.py MODEL TEXT [--steps N] [--save FOLDER]

The driver knows nothing of Megatron's layout. It asks each worker for its place, and deals the
batch out by the answers.
"""

import argparse
import os
import secrets
import site
import tempfile
from pathlib import Path
from unittest.mock import patch

# Read when Ray is imported. Despite its name, it keeps Ray on 127.0.0.1 on Linux too.
os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex(32)  # for this cluster alone
os.environ["RAY_worker_niceness"] = "0"  # noqa: SIM112

from mindspeed_ext.worker import MegatronWorker  # before Megatron

# isort: split
import ray
import torch
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func

from mindspeed_ext import device, hf
from mindspeed_ext.local_ranks import loopback_environment

TP, WORKERS, BATCH, LENGTH = 2, 4, 4, 32


class Trainer(MegatronWorker):
    def start(self, rank, store, model_path, learning_rate):
        torch.cuda.set_device(rank % torch.cuda.device_count())
        backend = device.current().backend
        torch.distributed.init_process_group(backend, store, rank=rank, world_size=WORKERS)
        parallel_state.initialize_model_parallel(tensor_model_parallel_size=TP)
        overrides = {"finalize_model_grads_func": finalize_model_grads}
        self.init_configs(model_path, torch.float32, override_transformer_config=overrides)
        (chunk,) = hf.build_model(self.tf_config, weights=model_path)
        self.model = DistributedDataParallel(self.tf_config, DistributedDataParallelConfig(), chunk)
        settings = OptimizerConfig(lr=learning_rate, weight_decay=0.0, adam_eps=1e-4)
        self.optimizer = get_megatron_optimizer(settings, [self.model])

    def train(self, rows):
        """One step on this replica's share of the batch. Returns its mean loss."""
        self.model.zero_grad_buffer()
        self.optimizer.zero_grad()
        (report,) = get_forward_backward_func()(
            forward_step_func=forward,
            data_iterator=iter([torch.tensor(rows).cuda()]),
            model=[self.model],
            num_microbatches=1,
            seq_length=LENGTH,
            micro_batch_size=len(rows),
        )
        self.optimizer.step()
        return report["loss"]

    def save(self, folder):
        hf.save_pretrained(self.model, folder)


def forward(batches, model):
    rows = next(batches)
    tokens, labels = rows[:, :-1].contiguous(), rows[:, 1:].contiguous()
    positions = torch.arange(LENGTH, device=rows.device).expand_as(tokens)
    losses = model(tokens, positions, None, labels=labels)
    return losses, lambda losses: (losses.mean(), {"loss": losses.mean().item()})


def start_ray(folder):
    """A cluster on this machine that contacts no other. With your own, use `ray.init()`."""
    # Unless the home folder has this file, Ray asks three clouds' metadata services where it is,
    # even with usage statistics off. Looking for TPUs can do the same.
    (folder / "ray_bootstrap_config.yaml").write_text("{}")
    restored = {"HOME": str(Path.home()), **loopback_environment()}
    with patch.dict(os.environ, HOME=str(folder), PYTHONUSERBASE=site.getuserbase()):
        ray.init(
            address="local",
            _node_ip_address="127.0.0.1",
            _temp_dir=str(folder),
            include_dashboard=False,
            num_cpus=0,
            resources={"TPU": 0},
            object_store_memory=2**27,
            runtime_env={"env_vars": restored},
        )


def train(args, tokens, store):
    share = {"cuda": {"num_gpus": 1}, "npu": {"resources": {"NPU": 1}}}
    actor = ray.remote(Trainer).options(num_cpus=0, **share.get(device.current().name, {}))
    workers = [actor.remote() for _ in range(WORKERS)]
    ray.get([w.start.remote(n, store, args.model, args.lr) for n, w in enumerate(workers)])
    sizes = ray.get(workers[0].get_megatron_global_info.remote())
    places = ray.get([worker.get_megatron_rank_info.remote() for worker in workers])
    print(sizes, *places, sep="\n")

    batches = tokens.unfold(0, BATCH * (LENGTH + 1), BATCH * (LENGTH + 1))
    for step in range(args.steps):
        shares = batches[step % len(batches)].view(BATCH, -1).chunk(sizes.dp_size)
        pairs = list(zip(workers, places, strict=True))
        losses = ray.get([w.train.remote(shares[at.dp_rank].tolist()) for w, at in pairs])
        by_replica = [loss for loss, at in zip(losses, places, strict=True) if at.tp_rank == 0]
        print(f"step {step}: loss {sum(by_replica) / sizes.dp_size:.6f}", flush=True)
    if args.save:
        ray.get([worker.save.remote(args.save.absolute()) for worker in workers])


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", help="a folder or a hub name; 2 must divide its head counts")
    parser.add_argument("text", type=Path, help="a UTF-8 file to train on")
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--lr", type=float, default=1e-4)
    parser.add_argument("--save", type=Path, help="a new folder for the trained model")
    args = parser.parse_args()
    try:  # before anything is started
        config = hf.transformer_config(args.model, torch.float32, tensor_model_parallel_size=TP)
        tokens = hf.load_tokenizer(args.model)(args.text.read_text("utf-8"))["input_ids"]
    except (ValueError, OSError) as error:
        parser.error(str(error))
    if len(tokens) < BATCH * (LENGTH + 1):
        parser.error(f"{args.text} has {len(tokens)} tokens; a batch takes {BATCH * (LENGTH + 1)}")
    if args.save and args.save.exists():
        parser.error(f"{args.save} exists")
    if device.current().name != "cpu" and torch.cuda.device_count() < WORKERS:
        parser.error(f"this needs {WORKERS} accelerators, or MINDSPEED_EXT_DEVICE=cpu")
    print(f"{config.hf_config.model_type}, {config.num_layers} layers, {len(tokens)} tokens")
    with tempfile.TemporaryDirectory() as folder:
        try:
            start_ray(Path(folder))
            train(args, torch.tensor(tokens), Path(folder, "store").as_uri())
        finally:
            ray.shutdown()


if __name__ == "__main__":
    main()
