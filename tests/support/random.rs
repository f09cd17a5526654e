//! Seeded randomness that can be replayed.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

pub use fastrand::Rng;

/// Whether this is `make soak`, where tests run at their full length.
pub fn soaking() -> bool {
    std::env::var_os("RAMAL_SOAK").is_some()
}

/// Runs `case` with the seeds from 1 to `quick`, or to `soak` in `make soak`.
/// `RAMAL_SEED=7` replays one seed, and `RAMAL_SEED=100..200` runs a range.
pub fn for_each_seed(quick: u64, soak: u64, mut case: impl FnMut(&mut Rng)) {
    let number = |text: &str| text.trim().parse::<u64>().expect("RAMAL_SEED is N or N..M");
    let seeds = match std::env::var("RAMAL_SEED") {
        Ok(text) => {
            let (first, last) = text.split_once("..").unwrap_or((&text, &text));
            number(first)..=number(last)
        }
        Err(_) => 1..=if soaking() { soak } else { quick },
    };
    for seed in seeds {
        if let Err(panic) = catch_unwind(AssertUnwindSafe(|| case(&mut Rng::with_seed(seed)))) {
            eprintln!("replay with RAMAL_SEED={seed}");
            resume_unwind(panic);
        }
    }
}
