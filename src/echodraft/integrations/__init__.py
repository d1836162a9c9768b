"""Adapters that other engines call. Each imports its own engine and no other."""
