"""The flight recorder: it logs the calls that a step makes outside modules, and plays them."""
