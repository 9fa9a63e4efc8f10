"""The text and the plans of labkit's own kernels. Pure: nothing here compiles or launches."""
