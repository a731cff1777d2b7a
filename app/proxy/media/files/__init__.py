"""Leaves a chat's images and videos as files, for the workers to decode, and turns a document into its pages.

`chat` surrounds vLLM's rendering of the messages. In it, `reading` takes each file's header in place of decoding it.
`outlines` then gives vLLM's processor what it needs to finish the prompt. `actors/media/` has the workers' side.

May import from media: cache, cutting, decode, file_item, memory.
"""
