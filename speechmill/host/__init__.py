"""`speechmill host`: a model behind OpenAI's audio API."""
