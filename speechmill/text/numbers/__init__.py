"""Numbers, ordinals, money and percentages as they are spoken."""
