//! The schemas and names that clients are shown.
