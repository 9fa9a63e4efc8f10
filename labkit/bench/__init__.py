"""Timing: the timer, the peers, sweeps, their results and comparisons."""
