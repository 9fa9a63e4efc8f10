"""What is checked and timed: a user's function, or a library's form of an op."""
