"""The patch manager. It knows nothing of Megatron."""

from mindspeed_ext.patching.manager import PatchManager, State
from mindspeed_ext.patching.patch import Patch, PatchError
from mindspeed_ext.patching.patch_set import Call, PatchSet, bind

__all__ = ["Call", "Patch", "PatchError", "PatchManager", "PatchSet", "State", "bind"]
