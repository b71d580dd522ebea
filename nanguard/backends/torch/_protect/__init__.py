"""Keeps bad steps away from weights, optimizer state and buffers.

It uses `_explain` only through `_explain.interface`.
"""
