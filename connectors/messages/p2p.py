"""Calls from a decode rank to a prefill rank, which steer the p2p transport. The pages go by a channel of their own."""

from ray_epd.connectors.records import Message


class Pair(Message, frozen=True):
    """Opens a channel between the two ranks, and keeps it while the call is open.

    Replies: Meet, and then Paired once the channel is up.
    """

    name: str


class Meet(Message, frozen=True):
    port: int  # the port of the store through which the two ranks form their process group


class Paired(Message, frozen=True):
    pass


class Send(Message, frozen=True):
    """Has the prefill rank send these pieces of its cache over the channel.

    Replies: nothing. The call ends when the pieces have been sent. If the send fails, the rank closes the link.
    """

    pair: str
    addresses: bytes  # int64, as are the sizes
    sizes: bytes
