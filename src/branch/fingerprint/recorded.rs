//! A cache in shared memory of the reads that are stored and committed, which spares a second read the store's index.
//!
//! It holds a digest of each, and forgets at random when it is full. No read leaves the store while its branch is open.

use crate::branch::record::Content;
use crate::branch::storage::Storage;
use crate::pg::backend::Local;
use crate::pg::shared::Shared;
use crate::pg::value::Value;
use crate::pg::worker;
use std::cell::RefCell;
use std::hash::{BuildHasher, Hash, Hasher, RandomState};
use std::sync::LazyLock;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

/// A cache line of digests, with zero for none.
type Bucket = [AtomicU64; 8];

/// In 8 MB, as many as one branch can read by default.
const CAPACITY: usize = 1 << 20;

static BUCKETS: Shared<Bucket> = Shared::array(c"ramal reads", CAPACITY / 8);
/// One picks the bucket and the other the digest. Every backend inherits them from the postmaster.
static SECRETS: LazyLock<[RandomState; 2]> = LazyLock::new(Default::default);
static UNCOMMITTED: Local<RefCell<Vec<Read>>> = Local::new(Vec::new());

pub fn reserve() {
    BUCKETS.reserve();
    LazyLock::force(&SECRETS);
}

pub struct Read {
    bucket: &'static Bucket,
    digest: u64,
}

impl Read {
    /// Keys that are equal in other bytes only miss each other.
    pub fn new(storage: &Storage, content: Content, row: &[Value]) -> Self {
        let mut hashers = SECRETS.each_ref().map(RandomState::build_hasher);
        // A migration that changes the keys' meaning makes the index anew.
        let place = (worker::database(), storage.layout.reads_index, content);
        hashers.iter_mut().for_each(|hasher| place.hash(hasher));
        for column in storage.key_columns() {
            let bytes = row[column.position].as_ref().map(|datum| column.bytes(datum));
            hashers.iter_mut().for_each(|hasher| bytes.hash(hasher));
        }
        let [bucket, digest] = hashers.map(|hasher| hasher.finish());
        Self { bucket: BUCKETS.for_hash(bucket), digest: digest.max(1) }
    }

    pub fn is_known(&self) -> bool {
        self.bucket.iter().any(|known| known.load(Relaxed) == self.digest)
    }

    pub fn remember_at_commit(self) {
        let mut uncommitted = UNCOMMITTED.borrow_mut();
        if uncommitted.len() < CAPACITY {
            uncommitted.push(self);
        }
    }

    fn remember(&self) {
        let free = self.bucket.iter().find(|known| [0, self.digest].contains(&known.load(Relaxed)));
        let any = &self.bucket[self.digest as usize % self.bucket.len()];
        free.unwrap_or(any).store(self.digest, Relaxed);
    }
}

/// Ends the transaction, or a subtransaction that is rolled back.
pub fn finish(committed: bool) {
    let uncommitted = UNCOMMITTED.take();
    if committed {
        uncommitted.iter().for_each(Read::remember);
    }
}
