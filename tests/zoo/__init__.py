"""Broken kernels of declared ops, each with its mended twin."""
