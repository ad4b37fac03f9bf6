"""One file for each framework: its adapter, and how its loaders are taken over.
Only these import a framework's patch, and none imports the framework itself.
"""
