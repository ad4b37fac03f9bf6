"""`python -m shim check`, which compares our loader with torch's on this machine's best device."""
