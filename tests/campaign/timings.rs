//! How long each kind of fault took, and how soon after it the mirror was streaming again.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Mutex;
use std::time::Duration;

#[derive(Default)]
pub struct Timings(Mutex<BTreeMap<&'static str, Kind>>);

#[derive(Default)]
struct Kind {
    /// In order.
    recoveries: Vec<Duration>,
    spent: Duration,
}

impl Timings {
    pub fn note(&self, fault: &'static str, recovery: Duration, spent: Duration) {
        let mut kinds = self.0.lock().unwrap();
        let kind = kinds.entry(fault).or_default();
        kind.recoveries.insert(kind.recoveries.partition_point(|&r| r < recovery), recovery);
        kind.spent += spent;
    }
}

impl fmt::Display for Timings {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        writeln!(formatter, "{:48} count  median   worst  in all", "seconds to stream again")?;
        self.0.lock().unwrap().iter().try_for_each(|(name, Kind { recoveries, spent })| {
            let count = recoveries.len();
            let [median, worst, spent] =
                [recoveries[count / 2], recoveries[count - 1], *spent].map(|t| t.as_secs_f64());
            writeln!(formatter, "{name:48} {count:5} {median:7.2} {worst:7.2} {spent:7.1}")
        })
    }
}
