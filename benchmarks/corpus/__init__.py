"""Forty training datasets, each written afresh with the operations of one public project's.

Half follow much-used projects, and half follow ordinary repositories. media.py has images, video,
audio and volumes, and rows.py has text, tables, series and robotics. They imitate users' code, so
they have no annotations and keep its habits.
"""
