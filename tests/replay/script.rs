//! Splits a psql script into statements, as far as the regression files need.

use std::path::Path;

use crate::support::scratch_directory;

/// Stands for psql's `\c`.
pub const RECONNECT: &str = "DISCARD ALL";

/// Temporary tables become lasting ones, as a branch leaves the former alone.
/// The data of COPY moves to files, and psql's own commands are left out.
pub fn statements(script: &str, suite: &Path) -> Vec<String> {
    let mut statements = Vec::new();
    let (mut rest, mut filename) = (script, String::new());
    let data = scratch_directory();
    while let Some((statement, command)) = next_statement(&mut rest) {
        if let Some(path) = command.strip_prefix(r"\set filename :abs_srcdir '") {
            filename = format!("'{}{path}", suite.display());
        }
        let mut statement = lasting(statement).replace(":'filename'", &filename);
        if first_word(&statement) == "copy" {
            if let Some(at) = statement.to_ascii_lowercase().rfind("stdin") {
                let path = data.join(statements.len().to_string());
                std::fs::write(&path, copy_data(&mut rest)).unwrap();
                statement.replace_range(at..at + 5, &format!("'{}'", path.display()));
            } else if let Some(at) = statement.to_ascii_lowercase().rfind("stdout") {
                statement.replace_range(at..at + 6, "'/dev/null'");
            }
        }
        statements.extend((!statement.is_empty()).then_some(statement));
        if command.split(' ').next() == Some(r"\c") {
            statements.push(RECONNECT.into());
        }
    }
    statements
}

pub fn first_word(statement: &str) -> String {
    words(statement).next().unwrap_or_default()
}

/// In lower case.
pub fn words(statement: &str) -> impl Iterator<Item = String> {
    let words = statement.split(|c: char| !c.is_alphanumeric() && c != '_');
    words.filter(|word| !word.is_empty()).map(str::to_ascii_lowercase)
}

fn lasting(statement: &str) -> String {
    let lower = statement.to_ascii_lowercase();
    let heads = ["create temp ", "create temporary ", "create or replace temp "];
    match heads.iter().find(|head| lower.starts_with(*head) && !lower.contains("on commit")) {
        Some(head) => {
            format!("{}{}", &head[..head.find("temp").unwrap()], &statement[head.len()..])
        }
        None => statement.into(),
    }
}

/// Takes text up to a semicolon or a backslash command, and returns both.
fn next_statement<'a>(rest: &mut &'a str) -> Option<(&'a str, &'a str)> {
    let (mut text, mut at, mut depth) = (*rest, 0, 0);
    while let Some(character) = text[at..].chars().next() {
        let tail = &text[at..];
        let through = |end: &str, from: usize| {
            tail[from..].find(end).map_or(tail.len(), |i| from + i + end.len())
        };
        let length = match character {
            '-' if tail.starts_with("--") => through("\n", 0),
            '/' if tail.starts_with("/*") => through("*/", 2),
            '\'' if text[..at].ends_with(['E', 'e']) => escaped_string_length(tail),
            '\'' => through("'", 1),
            '"' => through("\"", 1),
            '$' => dollar_tag(tail).map_or(1, |tag| through(tag, tag.len())),
            '\\' if tail.starts_with(r"\;") => {
                *rest = &tail[2..];
                return Some((text[..at].trim_end(), ""));
            }
            '\\' => {
                let (command, after) = tail.split_at(through("\n", 0));
                *rest = after;
                return Some((text[..at].trim_end(), command.trim_end()));
            }
            ';' if depth <= 0 => {
                *rest = &tail[1..];
                return Some((text[..at].trim_end(), ""));
            }
            _ => character.len_utf8(),
        };
        depth += i32::from(character == '(') - i32::from(character == ')');
        if at == 0 && (character.is_whitespace() || matches!(character, '-' | '/')) {
            text = &text[length..];
        } else {
            at += length;
        }
    }
    None
}

fn escaped_string_length(text: &str) -> usize {
    let mut characters = text.char_indices().skip(1);
    while let Some((at, character)) = characters.next() {
        match character {
            '\\' => _ = characters.next(),
            '\'' => return at + 1,
            _ => {}
        }
    }
    text.len()
}

fn dollar_tag(text: &str) -> Option<&str> {
    let end = text[1..].find(|c: char| !c.is_alphanumeric() && c != '_')? + 1;
    (text[end..].starts_with('$') && !text[1..].starts_with(|c: char| c.is_ascii_digit()))
        .then(|| &text[..=end])
}

/// A COPY that is meant to fail has no data, and SQL or a comment comes next.
fn copy_data<'a>(rest: &mut &'a str) -> &'a str {
    let lines = &rest[rest.find('\n').unwrap_or(0)..];
    let Some((data, after)) = lines.split_once("\n\\.\n") else { return "" };
    if data.lines().any(|line| line.ends_with(';') || line.starts_with("-- ")) {
        return "";
    }
    *rest = after;
    &lines[1..=data.len()]
}
