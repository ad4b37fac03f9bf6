"""`python -m shim`"""

from shim.cli.main import main

if __name__ == "__main__":
    main("python -m shim")
