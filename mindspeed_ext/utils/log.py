"""Our lines in the job's log."""

_said: set[str] = set()


def say(*lines: str) -> None:
    """Print on rank 0."""
    import torch.distributed as dist

    if not dist.is_initialized() or dist.distributed_c10d.get_rank() == 0:
        for line in lines:
            print(f"> mindspeed_ext: {line}", flush=True)


def say_once(*lines: str) -> None:
    new = [line for line in lines if line not in _said]
    _said.update(new)
    say(*new)
