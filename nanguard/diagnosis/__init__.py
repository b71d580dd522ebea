"""Private: why a step went bad. One trace format, one blame walk, one table of causes."""
