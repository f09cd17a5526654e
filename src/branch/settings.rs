//! The settings that tune branches. `ramal.branch` itself belongs to the session module.

use crate::pg::settings;
use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting};

pub static MAX_TRACKED_READS: GucSetting<i32> = GucSetting::<i32>::new(1_000_000);
pub static ALLOW_PUBLICATION: GucSetting<bool> = GucSetting::<bool>::new(false);
static MERGE_LOCK_TIMEOUT: GucSetting<i32> = GucSetting::<i32>::new(10_000);

pub fn define() {
    let plain = GucFlags::default();
    let description = c"The most rows whose reading one branch may record.";
    GucRegistry::define_int_guc(
        c"ramal.max_tracked_reads",
        description,
        c"",
        &MAX_TRACKED_READS,
        0,
        i32::MAX,
        GucContext::Suset,
        plain,
    );
    let description =
        c"How long a claim or a merge waits for a lock, where lock_timeout is not set.";
    GucRegistry::define_int_guc(
        c"ramal.merge_lock_timeout",
        description,
        c"",
        &MERGE_LOCK_TIMEOUT,
        0,
        i32::MAX,
        GucContext::Suset,
        GucFlags::UNIT_MS,
    );
    let description =
        c"Allows branches although a publication would send their rows to subscribers.";
    GucRegistry::define_bool_guc(
        c"ramal.allow_publication",
        description,
        c"",
        &ALLOW_PUBLICATION,
        GucContext::Suset,
        plain,
    );
}

pub fn with_lock_timeout<T>(body: impl FnOnce() -> T) -> T {
    settings::scoped(|| {
        if settings::peek(c"lock_timeout", |timeout| timeout == c"0") {
            settings::set("lock_timeout", &MERGE_LOCK_TIMEOUT.get().to_string());
        }
        body()
    })
}
