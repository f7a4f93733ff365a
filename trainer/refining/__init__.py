"""Refining: a small vector on every layer is distilled from the good answers of teachers.

`refiner` has the method and its numbers. `lessons` samples answers and takes the gradient toward them, `reward` says
which are good, and `material` has the prompts.
"""
