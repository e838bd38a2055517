"""Hold this process's sends and receives to the least that a backend may offer."""

import torch
import torch.distributed as dist


class _Done:
    def wait(self):
        return True


def make_strict():
    """Each call blocks until its peer has made the matching one, and takes no tag."""

    def strict(post):
        def blocking(tensor, peer, group):
            assert tensor.dtype == torch.int8 and tensor.is_contiguous() and tensor.numel()
            assert isinstance(peer, int)
            post(tensor, peer, group).wait()  # gloo sends only once the receive is posted
            return _Done()

        return blocking

    dist.isend, dist.irecv = strict(dist.isend), strict(dist.irecv)
