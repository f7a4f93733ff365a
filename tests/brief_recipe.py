"""Refining with short answers and few steps, for the tests of what surrounds it. `tests/trainer` has it whole."""

from trainer.refining import examples, refiner

WHOLE = {
    (refiner, "FIRST_ROUND"): refiner.FIRST_ROUND,
    (refiner, "LATER_ROUND"): refiner.LATER_ROUND,
    (refiner, "HELD_OUT_TOKENS"): refiner.HELD_OUT_TOKENS,
    (examples, "ANSWER_TOKENS"): examples.ANSWER_TOKENS,
}
BRIEF = {
    (refiner, "FIRST_ROUND"): refiner.FIRST_ROUND._replace(steps=4, sketch_steps=2),
    (refiner, "LATER_ROUND"): refiner.LATER_ROUND._replace(steps=2),
    (refiner, "HELD_OUT_TOKENS"): 12,
    (examples, "ANSWER_TOKENS"): 12,
}


def use(recipe):
    for (module, name), value in recipe.items():
        setattr(module, name, value)
