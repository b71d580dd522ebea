"""Private: what is bad and what to do about it. Imports no framework."""
