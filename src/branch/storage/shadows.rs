//! The shadow of each key that a branch has written, whether it is in the shadows' store or a created row itself.
//!
//! A key can have two if two transactions wrote it at once, one of them creating it.

use super::{Storage, Store, Stored, is_anchor, is_created};
use crate::branch::record::Content;
use crate::pg::check_for_interrupts;
use crate::pg::memory::Scratch;
use crate::pg::tuple::{Tid, View};
use crate::pg::value::Value;
use std::cmp::Ordering;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum ShadowId {
    InStore(Tid),
    InTwin(Tid),
}

impl Stored {
    fn shadow_id(&self) -> ShadowId {
        match self.tag.is_created {
            true => ShadowId::InTwin(self.tid),
            false => ShadowId::InStore(self.tid),
        }
    }
}

impl Storage {
    /// The shadow of this row's key, and whether main had a row there.
    pub fn shadow_of(
        &self,
        content: Content,
        view: View,
        row: &[Value],
    ) -> Option<(ShadowId, bool)> {
        let prefix = self.prefix(content, row);
        let describe = |slot| {
            let shadow = self.stored(slot);
            Some((shadow.shadow_id(), shadow.image().is_some()))
        };
        let own = |twin| is_created(twin).then(|| describe(twin))?;
        let own = self.heap(Store::Twin).find_map(view, &prefix, own);
        own.or_else(|| self.heap(Store::Shadows).find_map(view, &prefix, describe))
    }

    /// Visits each key that the branch has written, in key order: its shadow, and the branch's row if it has one.
    /// Returns whether it passed an anchor.
    pub fn for_each_written(
        &self,
        content: Content,
        view: View,
        mut visit: impl FnMut(&Stored, Option<&Stored>),
    ) -> bool {
        let (mut twins, mut shadows) =
            (self.all(Store::Twin, view, content), self.all(Store::Shadows, view, content));
        let mut has_anchors = false;
        let mut next_twin = || {
            std::iter::from_fn(|| twins.forward())
                .inspect(|&twin| has_anchors |= is_anchor(twin))
                .find(|&twin| !is_anchor(twin))
                .map(|twin| self.stored(twin))
        };
        let mut next_shadow = || shadows.forward().map(|shadow| self.stored(shadow));
        let (mut twin, mut shadow, scratch) = (next_twin(), next_shadow(), Scratch::new());
        while twin.is_some() || shadow.is_some() {
            check_for_interrupts();
            let order = scratch.fresh(|| {
                let order = match (&twin, &shadow) {
                    (Some(twin), Some(shadow)) => match self.compare_keys(&twin.row, &shadow.row) {
                        Ordering::Equal if twin.tag.is_created => Ordering::Less,
                        order => order,
                    },
                    _ => twin.is_none().cmp(&shadow.is_none()),
                };
                match (order, &twin, &shadow) {
                    (Ordering::Less, Some(own), _) if own.tag.is_created => visit(own, Some(own)),
                    // A deferrable key can be there twice until its transaction ends.
                    (Ordering::Less, ..) | (.., None) => {}
                    (_, twin, Some(shadow)) => {
                        visit(shadow, twin.as_ref().filter(|_| order.is_eq()))
                    }
                }
                order
            });
            if order.is_le() {
                twin = next_twin();
            }
            if order.is_ge() {
                shadow = next_shadow();
            }
        }
        has_anchors
    }
}
