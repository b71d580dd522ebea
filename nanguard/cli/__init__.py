"""Private: the `nanguard` command."""
