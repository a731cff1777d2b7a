"""Everything that one of our processes says to another, in one module for each conversation.

    jobs        proxy -> worker                 pool       anyone -> connector
    handoff     decode rank -> prefill worker   ranks      worker <-> the plugins in its engine
    p2p         decode rank -> prefill rank     fleet      proxy <-> fleet
    monitoring  proxy or fleet -> anyone        operators  proxy -> fleet
    traffic     proxy <-> fleet                 crashes    proxy <-> fleet
    media       proxy -> worker, or other proxies

A message that opens a call says under "Replies:" what may come back, and in which order. Any call may also fail.
A new message must be imported here, since the wire decodes only those in `ALL`. Two modules have no calls:
`plugin_params` has what travels inside vLLM's config and requests, and `engine_limits` the limits of a worker's engine.

May import from connectors: layout, records, step_time.
"""

from ray_epd.connectors.messages.crashes import CrashesRecorded, CrashRecord, FollowCrashRecords, Try, YourTurn
from ray_epd.connectors.messages.fleet import (
    Adapter,
    Admitted,
    ConnectorInfo,
    Difference,
    FleetEvent,
    GetFrontEnd,
    Live,
    Member,
    Members,
    ProxyReport,
    ServedVersion,
    Sync,
    Tallies,
    Tally,
    UpdateStatus,
    Watch,
)
from ray_epd.connectors.messages.handoff import (
    AnyKV,
    AwaitKV,
    Checksum,
    Checksummed,
    Computed,
    Confirm,
    Confirmed,
    GetRanks,
    HeldKV,
    PendingKV,
    Prefilled,
    Rank,
    RankList,
    ReadableKV,
    StockKV,
)
from ray_epd.connectors.messages.jobs import (
    Crashed,
    Describe,
    Description,
    Frames,
    Job,
    Missing,
    NeedsPixels,
    Output,
    Outputs,
    Published,
    Queued,
    Urgency,
    Waited,
)
from ray_epd.connectors.messages.media import (
    FileWork,
    FindMedia,
    HoldFile,
    MediaAliases,
    MediaAt,
    NotPreprocessed,
    ReadMedia,
)
from ray_epd.connectors.messages.monitoring import (
    AwaitDeath,
    Burden,
    DiskSpeed,
    DiskState,
    DiskStatus,
    Drain,
    Follow,
    FollowDisk,
    GetEnded,
    GetMetrics,
    GetRecent,
    GetSpeeds,
    GetStatus,
    GetTrace,
    LastVerdicts,
    Measured,
    Metrics,
    PoolStatus,
    PutTraces,
    Recent,
    Report,
    WorkerStatus,
)
from ray_epd.connectors.messages.operators import Applied, Apply, Refused, Rollback, Scale, Scaled, SetAdapter
from ray_epd.connectors.messages.p2p import Meet, Pair, Paired, Send
from ray_epd.connectors.messages.pool import (
    Announce,
    Blob,
    Checksums,
    Claim,
    Claimed,
    Commit,
    Credit,
    Extent,
    Extents,
    Gathered,
    GetChecksums,
    Granted,
    Lease,
    Read,
    Reserve,
)
from ray_epd.connectors.messages.ranks import (
    AwaitJobs,
    CacheChanged,
    CacheShape,
    ConfirmSave,
    Copied,
    Export,
    Exported,
    Exporter,
    FetchEmbeddings,
    Forget,
    Import,
    Imported,
    Importer,
    Inspect,
    JoinPrefixRanks,
    Loaded,
    Pace,
    Prefetch,
    PrefixLoaded,
    ReadEmbedding,
    Save,
    Stepped,
    WritePages,
)
from ray_epd.connectors.messages.traffic import (
    GetSent,
    GetTenantUses,
    HistoryPoint,
    Sent,
    SentLately,
    Spending,
    TakeTraffic,
    TenantUse,
    TenantUses,
    TokensLeft,
    TokensSpent,
    TrafficSample,
)
from ray_epd.connectors.records import Address, Message, Shape
from ray_epd.connectors.step_time import Speeds

ALL = tuple(kind for kind in globals().values() if isinstance(kind, type) and Message in kind.__mro__[1:])
