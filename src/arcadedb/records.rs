//! Record ids, and sets of them that stay small for millions of records.

use super::{Body, Client, Error, Language, sql_name};
use roaring::RoaringTreemap;
use serde::Deserialize;
use std::fmt;

const POSITION_BITS: u32 = 44;
const PAGE: usize = 50_000;

/// `#bucket:position`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Deserialize)]
#[serde(try_from = "String")]
pub struct Rid(u64);

impl TryFrom<String> for Rid {
    type Error = Error;

    fn try_from(text: String) -> Result<Self, Error> {
        let (bucket, position) =
            text.strip_prefix('#').and_then(|id| id.split_once(':')).ok_or(Error::Garbled)?;
        let number = |digits: &str| digits.parse::<u64>().map_err(|_| Error::Garbled);
        Ok(Self(number(bucket)? << POSITION_BITS | number(position)?))
    }
}

impl fmt::Display for Rid {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        write!(formatter, "#{}:{}", self.0 >> POSITION_BITS, self.0 & ((1 << POSITION_BITS) - 1))
    }
}

impl serde::Serialize for Rid {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_str(self)
    }
}

impl Rid {
    /// As the target of a SQL statement.
    pub fn list(rids: &[Self]) -> String {
        format!("[{}]", rids.iter().map(Self::to_string).collect::<Vec<_>>().join(","))
    }
}

#[derive(Default)]
pub struct Rids(RoaringTreemap);

impl Rids {
    pub fn remove(&mut self, rid: Rid) {
        self.0.remove(rid.0);
    }

    /// Newest first: a vertex lists its edges that way, and finds those at the front at once.
    pub fn pages(&self, size: usize) -> impl Iterator<Item = Vec<Rid>> {
        let mut rids = self.0.iter().rev().map(Rid);
        std::iter::repeat_with(move || rids.by_ref().take(size).collect::<Vec<_>>())
            .take_while(|page| !page.is_empty())
    }
}

impl Client {
    /// Every record of these types.
    pub fn rids(&self, type_names: &[String]) -> Result<Rids, Error> {
        #[derive(Deserialize)]
        struct Found {
            rid: Rid,
        }
        let mut rids = Rids::default();
        for name in type_names {
            let mut after = String::new();
            loop {
                let page = format!(
                    "SELECT @rid AS rid FROM {} {after} ORDER BY @rid LIMIT {PAGE}",
                    sql_name(name)
                );
                let found: Vec<Found> = self.query(&Body::new(Language::Sql, &page), None)?;
                rids.0.extend(found.iter().map(|found| found.rid.0));
                match found.get(PAGE - 1) {
                    Some(last) => after = format!("WHERE @rid > {}", last.rid),
                    None => break,
                }
            }
        }
        Ok(rids)
    }

    pub fn count(&self, type_name: &str) -> Result<u64, Error> {
        let count = format!("SELECT count(*) AS records FROM {}", sql_name(type_name));
        let rows: Vec<serde_json::Value> = self.query(&Body::new(Language::Sql, &count), None)?;
        rows.first().and_then(|row| row["records"].as_u64()).ok_or(Error::Garbled)
    }
}
