"""Which rotary frequencies a sequence gets, in a model where they depend on its length.

LongRoPE: a sequence is short or long as a whole, so one that grows past the switch is computed again.
Dynamic: as in transformers' `generate`, the prompt gets those of its own length, and each later token those
of the length that it reaches. Nothing is computed again.

Either way they follow from the sequence alone, and not from its chunks, its neighbours or the cache.
"""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class RotaryRule:
    switch: int = 0  # the longest sequence with the first frequencies; 0 if there are no others
    recomputes: bool = False

    def rotary_length(self, prompt_length: int, length: int) -> int:
        """The length that selects its frequencies. Sequences share cached blocks only if it is equal."""
        if self.recomputes:
            return self.switch + 1 if length > self.switch else 0
        return prompt_length if 0 < self.switch < prompt_length else 0

    def most_drafts(self, length: int, wanted: int) -> int:
        """Limit the draft tokens so that they stop at the switch, where everything is recomputed."""
        return (
            max(0, min(wanted, self.switch - length))
            if self.recomputes and length <= self.switch + 1
            else wanted
        )
