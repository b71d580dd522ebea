"""Judges an update, eagerly or in a graph, and withholds or undoes a bad one."""
