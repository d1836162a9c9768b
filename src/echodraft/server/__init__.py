"""The HTTP server: keys, limits, pacing and the chat page. The wire formats are in `protocols`."""
