"""What is measured: public data, and models with random weights."""
