"""What is measured: public data, corpora and models."""
