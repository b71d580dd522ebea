"""One module for each format. Each yields measured tensors, or raises `UnreadableError`."""
