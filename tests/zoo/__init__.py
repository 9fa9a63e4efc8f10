"""Broken kernels of declared ops, each with its fixed twin."""
