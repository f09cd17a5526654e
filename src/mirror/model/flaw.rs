//! Why a table cannot be mirrored, and what to do about it.

use super::catalog::Source;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Flaw {
    #[error("it has no primary key")]
    NoKey,
    #[error("its primary key is deferrable")]
    DeferrableKey,
    #[error("its replica identity, or that of a partition, does not include its key")]
    UnusableIdentity,
    #[error("it, or a partition, is not a logged heap table")]
    NotLogged,
    #[error("its key column \"{0}\" is left out")]
    KeyLeftOut(String),
    #[error("its tenant column \"{0}\" is missing or left out")]
    TenantLeftOut(String),
    #[error("the label \"{0}\" is in use")]
    LabelTaken(String),
    #[error("ArcadeDB cannot name a type \"{0}\"")]
    BadLabel(String),
    #[error("it cannot be an edge")]
    NotAnEdge,
}

impl Flaw {
    pub fn hint(&self) -> &'static str {
        match self {
            Self::NoKey => {
                "Add a primary key, or name a unique index with ALTER TABLE ... REPLICA IDENTITY USING INDEX."
            }
            Self::DeferrableKey => "Make the primary key NOT DEFERRABLE.",
            Self::UnusableIdentity => {
                "Run ALTER TABLE ... REPLICA IDENTITY DEFAULT on the table and its partitions."
            }
            Self::NotLogged => {
                "Only logged heap tables write their changes to the WAL. Run ALTER TABLE ... SET LOGGED."
            }
            Self::KeyLeftOut(_) => "Take the column out of skip, or add it to columns.",
            Self::TenantLeftOut(_) => {
                "Mirror that column, or pass another tenant_column; '' means none."
            }
            Self::LabelTaken(_) => "Pass another label to ramal_mirror().",
            Self::BadLabel(_) => {
                "Pass a label of at most 180 ASCII characters, without , * ~ or a leading $."
            }
            Self::NotAnEdge => {
                "An edge needs a key of exactly two foreign keys to mirrored tables, and nothing may reference it. \
                 Mirror those tables first, or pass as_edge => false."
            }
        }
    }

    /// What is wrong with a table whatever else is mirrored.
    pub(super) fn of(table: &Source) -> Option<Self> {
        let Some(key) = &table.key else { return Some(Self::NoKey) };
        if !table.leaves().all(|leaf| leaf.is_logged_heap) {
            return Some(Self::NotLogged);
        }
        if !key.immediate {
            return Some(Self::DeferrableKey);
        }
        let left_out = |column: &&String| !table.mirrors(column);
        let key = key.columns.iter().find(left_out).cloned().map(Self::KeyLeftOut);
        key.or_else(|| {
            table.mapping.tenant_column.iter().find(left_out).cloned().map(Self::TenantLeftOut)
        })
    }
}
