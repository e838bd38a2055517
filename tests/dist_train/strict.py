"""Hold this process's sends and receives to the least that a backend may offer."""

import torch

from mindspeed_ext.dist_train.wire import Wire


class _Done:
    def wait(self):
        return True


def make_strict():
    """Each call blocks until its peer has made the matching one, and has no tag of its own."""
    post = Wire.post

    def blocking(wire, operation, tensor, peer):
        def checked(tensors, rank, tag):
            (data,) = tensors
            assert data.dtype == torch.int8 and data.is_contiguous() and data.numel()
            assert tag == 0
            return operation(tensors, rank, tag)

        post(wire, checked, tensor, peer).wait()  # gloo sends only once the receive is posted
        return _Done()

    Wire.post = blocking
