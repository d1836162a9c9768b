"""Having a model rewrite a file, and writing the result back."""
