"""What makes the loader hold inside other frameworks. Nothing here imports one."""
