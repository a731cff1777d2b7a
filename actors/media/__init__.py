"""Turns a media file into the pixels that an engine takes. docs/media.md says when that happens where.

A proxy reads only the file's `headers`, and gives the model's `processor` a blank item of that size. The result is the
item's *outline*: its placeholder tokens, its small fields, and the shapes of its pixels. The file then travels to a
worker, whose `preprocessing` queues it for one of its `processes`. There a `preprocessor` does the `decoding`, runs the
same processor on the real item, and checks the result against the outline.

May import from actors: engine, forks, scheduling.
"""
