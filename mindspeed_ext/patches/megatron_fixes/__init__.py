"""Corrections of wrong numbers in Megatron itself, which hold on any device."""
