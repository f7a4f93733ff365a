"""The numbers of refining. Sizes are shares of the residual's RMS, so they suit any model."""

VERSION = 1  # goes up with any change to the numbers, so that no saved state mixes two rules

ROUNDS = 12
PROMPTS, SAMPLES, QUESTIONS = 10, 6, 10  # in a round; the samples are for each prompt
ANSWER_TOKENS, TEMPERATURE, TOP_K = 24, 0.6, 20

SHARE, USUAL_LAYERS = 0.11, 3  # the vector's size. With more layers it is smaller, since their effects add up
WEAKEST, STRONGEST = 0.7, 1.1  # each prompt gets a strength between these, so that the vector works over a range
STEP = 0.135  # of the vector's size
BETAS = (0.6, 0.95)

REWARD_NOISE = 0.05  # keeps a prompt whose answers are all alike from counting as much as any other
LEAST_ADVANTAGE = 0.5  # an answer nearer its prompt's mean is not worth a backward pass
FACT_WEIGHT = 1.0  # in standard deviations of the reward

HELD_OUT_PROMPTS = 24
STRENGTHS = (1.0, 0.8, 0.63, 0.5, 0.35, 0.25, 0.12)  # to try on them
