"""Save and load as a program on megatron.core alone does."""

import gc


def _request(trainer, loading):
    from megatron.core import parallel_state

    group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    (chunk,) = trainer.chunks
    state = {"model": chunk.sharded_state_dict(metadata={"dp_cp_group": group})}
    return state | {"optimizer": trainer.optimizer.sharded_state_dict(state, is_loading=loading)}


def start(job):
    """A new trainer, on ranks that may have had one."""
    from megatron.core import parallel_state

    from mindspeed_ext.parity.trainer import Trainer

    parallel_state.destroy_model_parallel()
    gc.freeze()  # Megatron collects garbage as it saves, and would walk all that was imported
    trainer = Trainer(job)
    trainer.config.grad_scale_func = trainer.optimizer.scale_loss
    return trainer


def save(trainer, folder, edit=lambda state: None):
    from megatron.core import dist_checkpointing

    folder.mkdir(parents=True, exist_ok=True)
    edit(state := _request(trainer, False))
    dist_checkpointing.save(state, str(folder))


def load(job, folder):
    from megatron.core import dist_checkpointing

    trainer = start(job)
    state = dist_checkpointing.load(_request(trainer, True), str(folder))
    trainer.chunks[0].load_state_dict(state["model"])
    trainer.optimizer.load_state_dict(state["optimizer"])
    return trainer
