"""The wrappers: the only code that knows Megatron's internals or its version.

Modules here import Megatron inside functions, so that the patches are in place before it loads.
"""
