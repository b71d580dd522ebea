"""Finds an edit of the user's source that cures a failed step, and tries it before offering it."""
