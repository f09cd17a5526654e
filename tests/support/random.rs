//! Seeded randomness that can be replayed.

use std::ops::RangeInclusive;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Mutex;

pub use fastrand::Rng;

/// Whether this is `make soak`, where tests run at their full length.
pub fn soaking() -> bool {
    std::env::var_os("RAMAL_SOAK").is_some()
}

/// Runs `case` with the seeds from 1 to `quick`, or to `soak` in `make soak`.
/// `RAMAL_SEED=7` replays one seed, and `RAMAL_SEED=100..200` runs a range.
pub fn for_each_seed(quick: u64, soak: u64, mut case: impl FnMut(&mut Rng)) {
    seeds(quick, soak).for_each(|seed| run(seed, &mut case));
}

/// The same on `lanes` threads. No seed begins after one has failed.
pub fn for_seeds_side_by_side(quick: u64, soak: u64, lanes: usize, case: impl Fn(&mut Rng) + Sync) {
    let left = Mutex::new(Some(seeds(quick, soak)));
    let next = || left.lock().unwrap().as_mut()?.next();
    std::thread::scope(|scope| {
        for _ in 0..lanes {
            scope.spawn(|| {
                let _stop = scopeguard::guard_on_unwind((), |()| *left.lock().unwrap() = None);
                std::iter::from_fn(next).for_each(|seed| run(seed, &case));
            });
        }
    });
}

fn seeds(quick: u64, soak: u64) -> RangeInclusive<u64> {
    let number = |text: &str| text.trim().parse::<u64>().expect("RAMAL_SEED is N or N..M");
    match std::env::var("RAMAL_SEED") {
        Ok(text) => {
            let (first, last) = text.split_once("..").unwrap_or((&text, &text));
            number(first)..=number(last)
        }
        Err(_) => 1..=if soaking() { soak } else { quick },
    }
}

fn run(seed: u64, case: impl FnOnce(&mut Rng)) {
    if let Err(panic) = catch_unwind(AssertUnwindSafe(|| case(&mut Rng::with_seed(seed)))) {
        eprintln!("replay with RAMAL_SEED={seed}");
        resume_unwind(panic);
    }
}
