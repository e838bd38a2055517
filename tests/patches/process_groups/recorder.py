"""Record the largest message on each of Megatron's groups, by wrapping torch.distributed."""

from tests.patches.process_groups import worlds

COLLECTIVES = (
    *("all_reduce", "reduce", "broadcast", "barrier", "gather", "scatter", "all_to_all"),
    *("all_gather", "all_gather_into_tensor", "all_gather_single", "all_to_all_single"),
    *("reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"),
    *("isend", "irecv", "send", "recv", "batch_isend_irecv"),
)


def _bytes(value):
    if isinstance(value, list):
        return sum(map(_bytes, value))
    return getattr(value, "nbytes", 0)


class Recorder:
    """Calls still go through. Object collectives are seen as the tensors that carry them."""

    def __init__(self):
        import torch.distributed as dist

        from mindspeed_ext.megatron_adaptor import patch_manager

        self.largest = {}
        for name in filter(vars(dist).__contains__, COLLECTIVES):
            target = f"torch.distributed.{name}"
            patch_manager.register_patch(target, self._record, mode="wrap", order=99)
        patch_manager.apply_patches()

    def _record(self, original, *args, **kwargs):
        from mindspeed_ext.patching import bind

        given = bind(original, args, kwargs).arguments
        for op in given.get("p2p_op_list", ()):
            self._note(op.group, op.tensor.nbytes)
        if "group" in given:
            self._note(given["group"], max(map(_bytes, given.values())))
        return original(*args, **kwargs)

    def _note(self, group, size):
        import torch.distributed as dist

        if dist.get_world_size(group) > 1:
            desc = (group or dist.group.WORLD).group_desc
            if "GLOO" not in desc:  # gloo groups have no HCCL buffer
                name = worlds.NAMES[desc]
                self.largest[name] = max(self.largest.get(name, 0), size)
