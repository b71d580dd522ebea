"""Finds out how an optimizer is tied to other ranks, and guards the engines that shard it."""
