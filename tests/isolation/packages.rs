//! The packages of added skills.

mod index;
mod node;
mod python;
mod storage;
