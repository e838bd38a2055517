"""A feature pack for Megatron-Core. Import `mindspeed_ext.megatron_adaptor` to install it."""

__version__ = "0.2.0"
