"""Op, and the ways to make one."""
