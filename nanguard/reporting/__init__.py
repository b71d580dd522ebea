"""Private: the terminal message, the files of a run, and the HTML report."""
