"""An op's graph: stand-ins for its operands, the steps that they leave, and gradients."""
