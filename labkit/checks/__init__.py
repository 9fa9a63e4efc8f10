"""Whether an impl is right: guarded trials, and the verdict on them."""
