"""The canonical form of a module, its digest, and the differences between two. Private."""
