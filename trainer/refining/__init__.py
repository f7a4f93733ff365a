"""Refining: a style vector goes on training, by policy gradient, on the answers that it makes the model give.

The method is in `recipe` (the numbers), `reward` (what a good answer is), `rounds` (the step) and `validation` (what is
kept). `refiner` puts them together, and `policy` runs the model.
"""
