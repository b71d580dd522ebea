"""The dynet adapter."""
