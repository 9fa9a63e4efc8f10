"""One kernel for every arity and layout: its planner, its tuning and its source."""
