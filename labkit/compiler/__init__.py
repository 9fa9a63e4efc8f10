"""From a graph to launches: cutting it into stages, lowering those, and running them."""
