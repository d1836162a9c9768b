"""A loaded model: loading it, submitting requests, and the Python interface."""
