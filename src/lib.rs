//! Run a skill that nobody vouches for.
