"""Cuts a prompt's media into items that can be encoded independently: tiles of an image, and segments of a video.

May import from media: file_item, memory.
"""
