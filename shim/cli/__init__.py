"""The command line: `run`, `demo` and `check`.
Nothing else imports this.
"""
