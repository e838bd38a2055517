"""Imported by the process that local ranks are forked from: what each would do first, done once."""

import gc
import warnings

from mindspeed_ext.parity import trainer  # noqa: F401

# isort: split
import torch

from mindspeed_ext.parity import Job, model

with warnings.catch_warnings():
    warnings.simplefilter("ignore")
    model.transformer_config(Job())  # the first config imports much of Megatron
with torch.profiler.record_function("preload"):  # as does an optimizer's first step, of torch
    pass
gc.freeze()  # a collection in a rank would copy every page that it visits
