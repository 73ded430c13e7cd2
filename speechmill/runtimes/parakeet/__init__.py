"""Decoding and likelihoods for Parakeet, in NumPy, whichever library runs its networks."""
