"""A file of work in, and a file of answers out."""
