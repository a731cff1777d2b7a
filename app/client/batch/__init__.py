"""Batch inference against a running application.

`job` runs `epd batch`: it reads requests with `inputs`, skips those that `checklist` marks as done, and appends each
result with `output`. `stage` sends the rows of a Ray Data pipeline, which does its own reading and checkpointing.

May import from client: chat_messages, client, completions, connection, flow.
"""
