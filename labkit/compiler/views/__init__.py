"""Takes the views out of a graph: they become its operands' strides, and its results'."""
