"""What is known of a step as it runs. `_protect` and `_explain` share only this."""
