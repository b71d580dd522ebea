"""Records a step's operations, as it runs or in a replay. It imports nothing of `_protect`."""
