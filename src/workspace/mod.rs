//! The folder in which programs work, as a transaction.
