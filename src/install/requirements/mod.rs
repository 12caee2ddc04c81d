//! Which packages a skill asks for.
