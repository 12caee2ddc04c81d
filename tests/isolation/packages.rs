//! The packages of added skills.
