"""What an op is and how it runs: its contract, its traced graph, and the stages made of that."""
