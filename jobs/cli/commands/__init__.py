"""A module for each command: its docstring is the help, `add_arguments` declares the flags and `run` does the job.

These modules import torch only inside `run`, so that `--help` answers at once.
"""
