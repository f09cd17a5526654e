//! Spotting a query that could read a file or a URL, for servers where ramal may not switch that off.

/// Whether it has `LOAD CSV`, or calls something that runs a string as a query.
pub fn may_load(query: &str) -> bool {
    let words = words(query);
    let pairs = [["LOAD", "CSV"], ["DO", "WHEN"], ["DO", "CASE"], ["SQL", "EVAL"]];
    // Inside backticks, a dotted name is one word.
    let parts: Vec<&str> = words.iter().flat_map(|(word, _)| word.split('.')).collect();
    parts.windows(2).any(|pair| pairs.iter().any(|banned| pair == banned))
}

/// What follows `EXPLAIN`, if it asks for a plan in place of rows.
pub fn explained(query: &str) -> Option<&str> {
    words(query).first().filter(|(word, _)| word == "EXPLAIN").map(|&(_, rest)| rest)
}

/// The names and keywords outside strings and comments, in capitals, each with the text after it.
/// Any other sign but a dot is an empty word.
fn words(query: &str) -> Vec<(String, &str)> {
    let (mut words, mut rest) = (Vec::new(), query);
    while let Some(first) = rest.chars().next() {
        let after = &rest[first.len_utf8()..];
        rest = match first {
            '/' if after.starts_with('/') => {
                after.find(['\n', '\r']).map_or("", |end| &after[end..])
            }
            '/' if after.starts_with('*') => {
                after[1..].split_once("*/").map_or(after, |(_, rest)| rest)
            }
            '\'' | '"' => past_string(after, first),
            '`' => {
                let (name, rest) = after.split_once('`').unwrap_or((after, ""));
                words.push((name.to_uppercase(), rest));
                rest
            }
            _ if first.is_ascii_alphabetic() || first == '_' => {
                let end = rest
                    .find(|c: char| !c.is_ascii_alphanumeric() && c != '_')
                    .unwrap_or(rest.len());
                words.push((rest[..end].to_uppercase(), &rest[end..]));
                &rest[end..]
            }
            _ => {
                let is_sign = first.is_ascii_punctuation() && first != '.';
                words.extend(is_sign.then(|| (String::new(), after)));
                after
            }
        };
    }
    words
}

fn past_string(text: &str, quote: char) -> &str {
    let mut characters = text.chars();
    while let Some(character) = characters.next().filter(|&character| character != quote) {
        if character == '\\' {
            characters.next();
        }
    }
    characters.as_str()
}

#[cfg(test)]
mod tests {
    use super::may_load;

    #[test]
    fn it_sees_through_case_comments_and_strings() {
        for query in [
            "load  csv FROM 'x' AS l RETURN l",
            "RETURN 'it\\'s' UNION LOAD /* ' */ // \"\n CSV FROM $x AS l RETURN l",
            "WITH 1 AS `a'` LOAD\u{a0}CSV FROM 'x' AS l RETURN l",
            "CALL apoc.do.when(true, 'x', '', {})",
            "CALL `do`.`when`(true, 'x', '', {})",
            "RETURN `sql.eval`('1')",
        ] {
            assert!(may_load(query), "{query}");
        }
        for query in [
            "RETURN 'LOAD CSV'",
            "MATCH (n) RETURN n.load, n.csv // LOAD CSV",
            "MATCH (n:`LOAD CSV`) RETURN n",
        ] {
            assert!(!may_load(query), "{query}");
        }
    }
}
