"""Refining fits a small vector on every layer to whole answers in a style.

`refiner` has the method from top to bottom. `material` has the prompts, `teachers` the models that answer them in the
style, `choosing` picks among the answers, and `examples` gives those their targets. `fitting` moves the vector toward
them, and `held_out` tests the result. A `reward` ranks the answers where a corpus or a user's function defines the
style.
"""
