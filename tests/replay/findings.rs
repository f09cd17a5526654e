//! Counts what was compared, and holds the differences against the list of known ones.

use std::collections::BTreeMap;

/// Lines of `suite file id reason`, where a reason is one that the file's head explains.
const KNOWN: &str = include_str!("differences.txt");

pub struct Findings {
    suite: &'static str,
    pub compared: usize,
    pub merges: usize,
    refusals: BTreeMap<&'static str, usize>,
    known: BTreeMap<&'static str, usize>,
    unknown: Vec<String>,
}

/// The documented refusal that an error message is, if it is one. Lines are `refusal TEXT`.
pub fn refusal(message: &str) -> Option<&'static str> {
    KNOWN
        .lines()
        .filter_map(|line| line.strip_prefix("refusal "))
        .find(|text| message.contains(text))
}

/// FNV-1a, to name a statement in a way that outlasts edits to the rest of its file.
fn id(text: &str) -> String {
    let hash = text
        .bytes()
        .fold(0x811c_9dc5_u32, |hash, byte| (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193));
    format!("{hash:08x}")
}

impl Findings {
    pub fn new(suite: &'static str) -> Self {
        Self {
            suite,
            compared: 0,
            merges: 0,
            refusals: BTreeMap::new(),
            known: BTreeMap::new(),
            unknown: Vec::new(),
        }
    }

    pub fn refused(&mut self, refusal: &'static str) {
        *self.refusals.entry(refusal).or_default() += 1;
    }

    /// `subject` is the statement or the permutation.
    pub fn differs(&mut self, file: &str, subject: &str, evidence: &str) {
        let key = format!("{} {file} {}", self.suite, id(subject));
        match KNOWN.lines().find_map(|line| line.strip_prefix(&key)) {
            Some(reason) => *self.known.entry(reason.trim()).or_default() += 1,
            None => {
                println!("=== {key}\n{subject}\n{evidence}\n");
                self.unknown.push(key);
            }
        }
    }

    /// `at_least` guards a whole run against comparing next to nothing.
    pub fn conclude(self, at_least: usize) {
        let Self { suite, compared, merges, refusals, known, unknown } = self;
        println!("{suite}: {compared} compared, {merges} merges checked");
        println!("refused: {refusals:#?}\nknown differences: {known:#?}");
        assert!(unknown.is_empty(), "{} differences are not in differences.txt", unknown.len());
        let whole = std::env::var_os("RAMAL_ONLY").is_none();
        assert!(compared >= if whole { at_least } else { 1 });
    }
}
