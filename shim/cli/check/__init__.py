"""`python -m shim check`: this machine's best device, with torch's loader as the oracle."""
