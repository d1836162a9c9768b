"""What the model has prefilled, kept for later requests."""
