"""`speechmill compare`: ranks models on one test set, and shows where they differ."""
