//! The Python and Node packages of added skills.
