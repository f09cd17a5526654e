//! What differs between Postgres 15 and 18, behind one signature each.
