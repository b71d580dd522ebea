"""Reads the failed graph, and finds the lines that made its nodes."""
