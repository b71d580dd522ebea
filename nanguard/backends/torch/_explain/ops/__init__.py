"""Turns the operations that the recorder sees into the records of a trace."""
