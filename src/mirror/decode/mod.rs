//! Reading rows out of Postgres: from the WAL through a logical slot, and from tables under a snapshot.

mod encoder;
mod plugin;
mod reader;
mod scan;
pub mod slot;
mod values;

pub use encoder::{Encoder, Refused, Tuple, relation_in_hand};
pub use plugin::{Commit, Listener, RowEvent, permit_plugin};
pub use reader::{Position, Reader};
pub use scan::{Snapshot, is_in_the_way, with_tuples};
pub use values::TEXT_SETTINGS;
