"""Private: readers behind `nanguard scan`."""
