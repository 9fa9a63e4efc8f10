"""A PyTorch function as a graph of labkit's steps. Its modules need PyTorch."""
