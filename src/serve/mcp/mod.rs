//! The Model Context Protocol front end, over stdio and Streamable HTTP. Each skill is a tool, and its `SKILL.md` is a
//! resource. `handler.rs` answers the requests of both transports.

mod answer_memory;
mod confirm;
mod finder;
mod handler;
mod lines;
mod message;
mod search_tools;
mod sessions;
mod stdio;
mod tools;

pub use handler::ToolMode;
pub use sessions::Sessions;
pub use stdio::over_stdio;
