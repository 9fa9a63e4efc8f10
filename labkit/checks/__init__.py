"""Proof that an impl is right: ULP distances, the oracle, guarded trials and verdicts."""
