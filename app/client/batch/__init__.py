"""Large jobs. `job` is `epd batch`: it sends the `inputs` that the `checklist` lacks, and appends to the `output`.

`stage` does the same for Ray Data, which has its own reading and checkpoints.

May import from client: chat_messages, client, completions, connection, flow.
"""
