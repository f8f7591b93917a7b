"""A module or a compile report, summarized as text or as a page. Private."""
