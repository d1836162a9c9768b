"""Wire formats. Each only translates: its body into a `ChatRequest`, and events into its replies."""
