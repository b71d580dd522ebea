"""Measures and judges an update in the graph, and puts back what a bad step has changed."""
