"""Tries to break the filter's promise, through the public API alone, on scenes generated from a seed.

`scenes` draws one of the `models` and some `margins`, both written as `formulas`. `symmetries` gives it to the filter
in some frame of reference, `policies` attack it, the `judge` says what really happened, and `trial` keeps the score.
"""

from falsifier.scenes import FAMILIES, generate, seeds
from falsifier.trial import FINDINGS, falsify

__all__ = ["FAMILIES", "FINDINGS", "falsify", "generate", "seeds"]
