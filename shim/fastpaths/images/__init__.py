"""Image pipelines, with the pixels and the draws of Pillow and torchvision.
This is imported only once a traced dataset opens an image. pipeline.py is the way in.
"""
