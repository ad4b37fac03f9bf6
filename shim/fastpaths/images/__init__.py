"""Image pipelines, with the same pixels and random draws as Pillow and torchvision.

This package is imported only once a traced dataset opens an image. Start reading at pipeline.py.
"""
