"""The inputs that both sides of the comparison share."""

import torch

TEMPLATES = [
    "When{a} and{b} went to the shops,{c} gave the bag to",
    "When{a} and{b} went to the park,{c} gave the ball to",
    "When{a} and{b} went to the store,{c} gave an apple to",
    "After{a} and{b} went to the bar,{c} gave a drink to",
]
NAMES = [(" John", " Mary"), (" Tom", " James"), (" Dan", " Paul"), (" Martin", " Amy")]
# Random tokens cost the same as prose.
ABLATED = torch.randint(1000, 10_000, (2, 64), generator=torch.Generator().manual_seed(0))
LONG = torch.randint(1000, 10_000, (1, 1024), generator=torch.Generator().manual_seed(1))
SENTENCE = "The quick brown fox jumps over the lazy dog."


def patching_prompts():
    """Eight clean prompts, each with the other name as its corrupted twin's giver."""
    rows = [
        (template.format(a=a, b=b, c=giver), template.format(a=a, b=b, c=taker), taker, giver)
        for template, (a, b) in zip(TEMPLATES, NAMES, strict=True)
        for giver, taker in [(a, b), (b, a)]
    ]
    return [list(column) for column in zip(*rows, strict=True)]
