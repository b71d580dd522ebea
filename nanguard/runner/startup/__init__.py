"""On PYTHONPATH under `nanguard run`, so that Python loads `sitecustomize` in workers."""
