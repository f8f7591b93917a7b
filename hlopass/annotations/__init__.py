"""A module's sharding and memory annotations as a whole: check them, convert them, move them. Private."""
