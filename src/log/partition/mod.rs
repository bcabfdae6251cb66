//! One partition's log in memory, and the table of a shard's logs. Nothing here does I/O.

mod abort_search;
mod aborted;
mod epochs;
mod files;
mod flushing;
mod frozen;
mod identity;
mod log;
mod logs;
mod policy;
mod producer_replay;
mod producers;
mod records;
mod settings;
mod state;
mod tail;
mod traffic;
mod transactions;

pub use self::abort_search::AbortSearch;
pub use self::aborted::{Aborted, AbortedList, Unlisted};
pub use self::epochs::{EpochEnd, Epochs};
pub use self::files::{LogFiles, Unsynced};
pub use self::flushing::{FileWork, FlushStep};
pub use self::frozen::{FrozenLog, Transit};
pub use self::identity::{Identity, LogName};
pub use self::log::{Log, READING_ALONG_TIME, StoredRange};
pub use self::logs::{LogKey, Logs};
pub use self::producer_replay::{ProducerReplay, ProducerSearch};
pub use self::producers::{Admission, Producer, Producers, Written};
pub use self::records::{Limit, Records, empty_batch, has_every_record};
pub use self::settings::LogSettings;
pub use self::state::{Cut, LogState, Replacement, SavedLog};
pub use self::tail::{Run, Tail, UNJOURNALED};
pub use self::transactions::{LastMarker, OpenTransaction, Transactions, UnreplicatedMarker};

/// Log sequence number: an entry's number in its journal, counted from the start of the process.
pub type Lsn = u64;
