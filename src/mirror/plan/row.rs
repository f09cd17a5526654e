//! Rows as JSON text, written once and then only copied.

use crate::arcadedb::Rid;

/// A JSON value for each property. An empty cell is a TOASTed value that an update left alone.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Row {
    /// Each cell, followed by a comma.
    text: Vec<u8>,
    ends: Vec<u32>,
}

impl Row {
    pub fn clear(&mut self) {
        self.text.clear();
        self.ends.clear();
    }

    pub fn push<T>(&mut self, write: impl FnOnce(&mut Vec<u8>) -> T) -> T {
        let result = write(&mut self.text);
        self.text.push(b',');
        self.ends.push(self.text.len() as u32);
        result
    }

    pub fn cell(&self, index: usize) -> &[u8] {
        &self.text[self.prefix(index).len()..self.ends[index] as usize - 1]
    }

    /// The first `cells` cells.
    pub fn prefix(&self, cells: usize) -> &[u8] {
        &self.text[..cells.checked_sub(1).map_or(0, |last| self.ends[last] as usize)]
    }

    pub fn bytes(&self) -> usize {
        self.text.len()
    }

    fn cells(&self) -> impl Iterator<Item = &[u8]> {
        (0..self.ends.len()).map(|index| self.cell(index))
    }

    pub(super) fn unchanged(&self) -> Vec<usize> {
        self.cells()
            .enumerate()
            .filter(|(_, cell)| cell.is_empty())
            .map(|(index, _)| index)
            .collect()
    }

    /// Takes the cells that this row lacks from an earlier version of it.
    pub fn over(self, earlier: &Self) -> Self {
        if self.cells().all(|cell| !cell.is_empty()) {
            return self;
        }
        let mut merged = Self::default();
        for (index, cell) in self.cells().enumerate() {
            let cell = if cell.is_empty() && index < earlier.ends.len() {
                earlier.cell(index)
            } else {
                cell
            };
            merged.push(|text| text.extend_from_slice(cell));
        }
        merged
    }
}

/// A JSON array of rows, each an array of cells or, with `names`, an object.
#[derive(Clone, Default)]
pub struct Rows {
    json: Vec<u8>,
    count: usize,
    /// How many leading cells hold anything but null, in any row.
    width: usize,
    /// Each as `"name":`.
    names: Vec<String>,
    /// How much of `json` they take.
    name_bytes: usize,
}

impl Rows {
    pub fn of_rids(rids: &[Rid]) -> Self {
        let mut rows = Self::default();
        rids.iter().for_each(|rid| rows.push_cells(&[format!("\"{rid}\",").as_bytes()]));
        rows
    }

    pub(super) fn named(names: Vec<String>) -> Self {
        Self {
            names: names.into_iter().map(|name| format!("{}:", serde_json::json!(name))).collect(),
            ..Self::default()
        }
    }

    pub fn are_records(&self) -> bool {
        !self.names.is_empty()
    }

    pub fn push(&mut self, row: &Row) {
        if self.are_records() {
            self.open(b'{');
            for (name, cell) in
                self.names.iter().zip(row.cells()).filter(|(_, cell)| *cell != b"null")
            {
                [name.as_bytes(), cell, b","]
                    .iter()
                    .for_each(|part| self.json.extend_from_slice(part));
                self.name_bytes += name.len();
            }
            return self.close(b'}');
        }
        // Cypher reads past the end of a list as null.
        let width = (0..row.ends.len())
            .rfind(|&index| !matches!(row.cell(index), b"" | b"null"))
            .map_or(1, |i| i + 1);
        self.width = self.width.max(width);
        if row.cells().take(width).all(|cell| !cell.is_empty()) {
            return self.push_cells(&[row.prefix(width)]);
        }
        let cells = row
            .cells()
            .take(width)
            .flat_map(|cell| [if cell.is_empty() { b"null" } else { cell }, b","]);
        self.push_cells(&cells.collect::<Vec<_>>());
    }

    /// Adds one row, made of texts like those of [`Row::prefix`].
    pub(super) fn push_cells(&mut self, parts: &[&[u8]]) {
        self.open(b'[');
        parts.iter().for_each(|part| self.json.extend_from_slice(part));
        self.close(b']');
    }

    fn open(&mut self, bracket: u8) {
        let separator = if self.json.pop().is_some() { b',' } else { b'[' };
        self.json.extend([separator, bracket]);
    }

    /// In place of the last cell's comma.
    fn close(&mut self, bracket: u8) {
        self.json.pop();
        self.json.extend([bracket, b']']);
        self.count += 1;
    }

    pub fn json(&self) -> &[u8] {
        if self.is_empty() { b"[]" } else { &self.json }
    }

    /// Without the names, which ArcadeDB does not store with a record.
    pub(super) fn value_bytes(&self) -> usize {
        self.json().len() - self.name_bytes
    }

    /// The most that the names add to one row.
    pub(super) fn name_bytes_each(&self) -> usize {
        self.names.iter().map(String::len).sum()
    }

    pub fn len(&self) -> usize {
        self.count
    }

    pub fn is_empty(&self) -> bool {
        self.count == 0
    }

    pub fn is_full(&self) -> bool {
        super::batch::is_full(self.count, self.json.len())
    }

    pub(super) fn width(&self) -> usize {
        self.width
    }
}
