"""The life of a training step, written once for all adapters. It imports no framework."""
