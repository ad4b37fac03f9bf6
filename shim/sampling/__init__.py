"""Which rows form which batch, and with which random draws. No I/O."""
