"""The numbers of refining. Sizes are shares of the residual's RMS, so they suit any model."""

VERSION = 2  # goes up with any change to the numbers, so that no saved state mixes two rules

ROUNDS = 8
PROMPTS, SAMPLES, QUESTIONS = 10, 6, 10  # in a round; the samples are for each prompt
ANSWER_TOKENS, TEMPERATURE, TOP_K = 24, 0.6, 20

SHARE, USUAL_LAYERS = 0.11, 3  # the vector's size. With more layers it is smaller, since their effects add up
# Each prompt gets a strength between these. Weak ones teach the style, and strong ones show the damage.
WEAKEST, STRONGEST = 0.4, 1.1
FIRST_STEP, HALVING_ROUNDS = 0.3, 8  # a step is a share of the vector's size. Later ones are shorter, to average noise
BETAS = (0.6, 0.95)

REWARD_NOISE = 0.05  # keeps a prompt whose answers are all alike from counting as much as any other
LEAST_ADVANTAGE = 0.5  # an answer nearer its prompt's mean is not worth a backward pass
FACT_WEIGHT = 2.0  # in standard deviations of the reward

HELD_OUT_PROMPTS = 24
STRENGTHS = (1.0, 0.8, 0.63, 0.5, 0.35, 0.25, 0.12)  # to try on them
