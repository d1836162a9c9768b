"""Is the output right, on every architecture and under load?"""
