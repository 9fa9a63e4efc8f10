"""Timing: the timer, sweeps, tuning and profiles."""
