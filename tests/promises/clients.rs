//! `sandbox client` and `sandbox secret`.
