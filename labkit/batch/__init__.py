"""`labkit run`: notebooks executed through papermill, their sweeps saved row by row and run in workers."""
