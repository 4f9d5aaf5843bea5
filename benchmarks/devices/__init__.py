"""Transfers of GPU memory, beside the plain copies that bound them."""
