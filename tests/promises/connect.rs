//! `sandbox connect`.
