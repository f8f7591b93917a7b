"""Passes, their registry, pipeline strings, the pass manager and the pattern driver. Private."""
