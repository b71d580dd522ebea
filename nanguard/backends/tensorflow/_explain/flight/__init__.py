"""The flight recorder, which explains eager steps without running them again."""
