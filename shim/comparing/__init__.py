"""`shim.compare`: one loader under torch and under our options. Start reading at race.py."""
