"""Finds repeated layers in a flat dataflow graph, and turns them into loops. Private."""
