"""Describes each kind of optimizer's call as an `Update`, and submits it."""
