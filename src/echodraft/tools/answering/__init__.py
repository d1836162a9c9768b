"""Having a model answer many prompts, to make a corpus of how it writes."""
