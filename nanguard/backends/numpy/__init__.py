"""The numpy adapter."""
