"""The only code that rebinds another library's attributes or uses its private names.
Each file is for one library, and says which releases it knows.
"""
