"""`jz serve`: OpenAI's and Anthropic's APIs, as one more client of the engine."""
