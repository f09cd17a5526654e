//! Measures a subject against its reference, and prints the ratio, its spread and the target.

use std::fmt;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::process::ExitCode;
use std::time::Instant;

use crate::support::Server;

/// A name to choose it by, and a function that sets up, measures, and asserts that the work was done.
pub type Case = (&'static str, fn(&mut Report));

#[derive(Clone, Copy)]
pub enum Target {
    AtLeast(f64),
    AtMost(f64),
    Between(f64, f64),
    /// A figure for context.
    None,
}

#[derive(Default)]
pub struct Report {
    met: usize,
    missed: Vec<String>,
    broken: Vec<&'static str>,
}

/// How long `work` took, in milliseconds.
pub fn milliseconds<T>(work: impl FnOnce() -> T) -> f64 {
    let start = Instant::now();
    work();
    start.elapsed().as_secs_f64() * 1e3
}

/// The value that this fraction of the samples is below: 0.5 for the median.
pub fn quantile(samples: impl IntoIterator<Item = f64>, fraction: f64) -> f64 {
    let mut samples: Vec<f64> = samples.into_iter().collect();
    samples.sort_by(f64::total_cmp);
    let position = (samples.len() - 1) as f64 * fraction;
    let (below, above) = (samples[position.floor() as usize], samples[position.ceil() as usize]);
    below + (above - below) * position.fract()
}

/// `(subject, reference)` for each round, after one that only warms. The two take turns at going
/// first, so that a drift of the machine or the data falls on both.
pub fn interleave<T>(
    rounds: usize,
    mut subject: impl FnMut() -> T,
    mut reference: impl FnMut() -> T,
) -> Vec<(T, T)> {
    let round = |number: usize| {
        if number.is_multiple_of(2) {
            (subject(), reference())
        } else {
            let reference = reference();
            (subject(), reference)
        }
    };
    let mut pairs: Vec<_> = (0..=rounds).map(round).collect();
    pairs.remove(0);
    pairs
}

impl Report {
    pub fn start() -> Self {
        let version = Server::shared().session().value("SHOW server_version");
        let cores = std::thread::available_parallelism().unwrap();
        let load = std::fs::read_to_string("/proc/loadavg").unwrap();
        println!(
            "Postgres {version}, {cores} cores, load average {}",
            load.split(' ').next().unwrap()
        );
        println!("A ratio is the median over interleaved pairs; the spread is its quartiles.\n");
        print_line(["", "ramal", "reference", "unit", "ratio", "spread", "target", ""]);
        Self::default()
    }

    /// A case that fails does not keep the others from running.
    pub fn run(&mut self, (name, case): Case) {
        let start = Instant::now();
        println!("[{name}]");
        if catch_unwind(AssertUnwindSafe(|| case(self))).is_err() {
            self.broken.push(name);
        }
        println!("  ({:.0} s)", start.elapsed().as_secs_f64());
    }

    /// Interleaves two measurements, each of which returns a figure in `unit`.
    /// The target is for `subject / reference`.
    pub fn compare(
        &mut self,
        (name, unit, target): (&str, &str, Target),
        rounds: usize,
        subject: impl FnMut() -> f64,
        reference: impl FnMut() -> f64,
    ) {
        self.ratio((name, unit, target), &interleave(rounds, subject, reference));
    }

    /// The same for `(subject, reference)` pairs that the case has measured itself.
    pub fn ratio(&mut self, (name, unit, target): (&str, &str, Target), pairs: &[(f64, f64)]) {
        let measured = |figure: f64| figure.is_finite() && figure > 0.0;
        assert!(pairs.iter().all(|&(a, b)| measured(a) && measured(b)), "{name}: {pairs:?}");
        let ratio = |fraction| {
            quantile(pairs.iter().map(|(subject, reference)| subject / reference), fraction)
        };
        let verdict = self.judge(name, target, ratio(0.5));
        print_line([
            name,
            &figure(quantile(pairs.iter().map(|pair| pair.0), 0.5)),
            &figure(quantile(pairs.iter().map(|pair| pair.1), 0.5)),
            unit,
            &format!("{:.2}", ratio(0.5)),
            &format!("{:.2}-{:.2}", ratio(0.25), ratio(0.75)),
            &target.to_string(),
            verdict,
        ]);
    }

    /// A figure whose target is in its own unit, such as megabytes.
    pub fn absolute(&mut self, (name, unit, target): (&str, &str, Target), value: f64) {
        let verdict = self.judge(name, target, value);
        print_line([name, &figure(value), "", unit, "", "", &target.to_string(), verdict]);
    }

    /// Fails for wrong results alone. A missed target is a finding, and machines are noisy.
    pub fn finish(self) -> ExitCode {
        println!("\n{} targets met, {} missed", self.met, self.missed.len());
        self.missed.iter().for_each(|name| println!("  missed: {name}"));
        self.broken.iter().for_each(|name| println!("  FAILED: {name}"));
        ExitCode::from(u8::from(!self.broken.is_empty()))
    }

    fn judge(&mut self, name: &str, target: Target, value: f64) -> &'static str {
        let met = match target {
            Target::AtLeast(low) => value >= low,
            Target::AtMost(high) => value <= high,
            Target::Between(low, high) => (low..=high).contains(&value),
            Target::None => return "",
        };
        if met {
            self.met += 1;
            "met"
        } else {
            self.missed.push(name.into());
            "MISSED"
        }
    }
}

fn print_line([name, subject, reference, unit, ratio, spread, target, verdict]: [&str; 8]) {
    println!(
        "  {name:<58}{subject:>9} {reference:>9} {unit:<7}{ratio:>6} {spread:>11} {target:>10} {verdict}"
    );
}

/// At least three significant digits.
pub fn figure(value: f64) -> String {
    let decimals = [100.0, 10.0, 1.0].iter().filter(|&&bound| value < bound).count();
    format!("{value:.decimals$}")
}

impl fmt::Display for Target {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::AtLeast(low) => write!(formatter, ">= {low}"),
            Self::AtMost(high) => write!(formatter, "<= {high}"),
            Self::Between(low, high) => write!(formatter, "{low}-{high}"),
            Self::None => Ok(()),
        }
    }
}
