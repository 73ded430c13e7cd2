"""The different ways to write the same speech, which scoring must not count as errors."""
