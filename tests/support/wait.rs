//! Waiting for what another process does.

use std::time::{Duration, Instant};

/// Far above what a busy machine needs: reaching it means a hang.
pub const PATIENCE: Duration = Duration::from_secs(90);

/// Polls until `condition` holds, and panics with `what` if it never does.
#[track_caller]
pub fn eventually(what: &str, condition: impl FnMut() -> bool) {
    assert!(within(PATIENCE, condition), "timed out waiting for {what}");
}

/// Whether `condition` came to hold before the limit.
pub fn within(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    let mut pause = Duration::from_millis(1);
    while !condition() {
        if start.elapsed() > limit {
            return false;
        }
        std::thread::sleep(pause);
        pause = (pause * 2).min(Duration::from_millis(50));
    }
    true
}
