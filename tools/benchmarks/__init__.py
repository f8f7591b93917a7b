"""The sections of tools/bench.py. Each yields the rows of a table, headings first."""
