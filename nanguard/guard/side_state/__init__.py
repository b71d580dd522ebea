"""Names what a skipped batch has left in the script's own variables, which no skip restores."""
