"""The disk cache under a node's pool. It keeps the pool's entries for longer, and across restarts.

    pool ──write behind, many entries to a file──▶ folder on disk
         ◀──read and check, when a lease asks for an entry that the pool lacks──

`index` knows what the disk has, and `folder` does the I/O. `tier` joins them to the pool, with `write_queue` and
`reader` as its two halves. Only `folder` touches a disk, so simulations run the rest.

May import from pool: feed, pool.
"""
