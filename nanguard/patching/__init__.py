"""Puts functions around those of other libraries, and takes them off again."""
