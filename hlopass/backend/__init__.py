"""Targets, compiling, the executable cache, `.hlox` files and the runtime. Private."""
