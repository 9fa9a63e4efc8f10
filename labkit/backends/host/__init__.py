"""The CPU: a C++ compiler and a shim run the same kernel text."""
