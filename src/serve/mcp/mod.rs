//! The Model Context Protocol front end, over stdio and Streamable HTTP. A published skill is a tool of its own, and
//! added skills share a few tools. `handler.rs` answers the requests of both transports.

mod advice;
mod answer;
mod answer_memory;
mod call;
mod confirm;
mod context;
mod endpoint;
mod excerpt;
mod files;
mod finder;
mod handler;
mod images;
mod instructions;
mod kept;
mod lines;
mod links;
mod media;
mod message;
mod pages;
mod progress;
mod read_skill;
mod resources;
mod sessions;
mod shared_tools;
mod skill_files;
mod skill_guide;
mod skills_extension;
mod stdio;
mod tool_list;
mod tools;

pub use endpoint::ToolMode;
pub use sessions::Sessions;
pub use stdio::over_stdio;
