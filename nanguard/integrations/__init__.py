"""Callbacks for Lightning, the transformers Trainer and Keras."""
