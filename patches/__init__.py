"""The only code that rebinds another library's attributes or uses its private names."""
