"""A worker: its part of the run, its model, its signals and its progress."""
