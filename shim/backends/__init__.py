"""One file for each kind of device, and the registry that chooses among them."""
