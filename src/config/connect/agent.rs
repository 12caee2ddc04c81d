//! What differs between the agents that `sandbox connect` knows.

use crate::config::edit::json::{Dialect, JSONC};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Agent {
    /// Claude Code: .mcp.json
    Claude,
    /// Codex: .codex/config.toml
    Codex,
    /// Cursor: .cursor/mcp.json
    Cursor,
    /// VS Code: .vscode/mcp.json
    Vscode,
    /// Gemini CLI: .gemini/settings.json
    Gemini,
}

impl Agent {
    /// Its settings, from the project's folder.
    pub fn file(self) -> &'static str {
        match self {
            Self::Claude => ".mcp.json",
            Self::Codex => ".codex/config.toml",
            Self::Cursor => ".cursor/mcp.json",
            Self::Vscode => ".vscode/mcp.json",
            Self::Gemini => ".gemini/settings.json",
        }
    }

    /// The key under which its servers are.
    pub fn servers_key(self) -> &'static str {
        match self {
            Self::Claude | Self::Cursor | Self::Gemini => "mcpServers",
            Self::Codex => "mcp_servers",
            Self::Vscode => "servers",
        }
    }

    /// The JSON that it reads. `None` if its file is TOML.
    pub fn dialect(self) -> Option<Dialect> {
        let without_trailing_commas = |comments| Dialect {
            comments,
            trailing_commas: false,
        };
        match self {
            Self::Claude => Some(without_trailing_commas(false)),
            Self::Gemini => Some(without_trailing_commas(true)),
            Self::Cursor | Self::Vscode => Some(JSONC),
            Self::Codex => None,
        }
    }

    /// An editor may be started from a desktop, with another `PATH` and in any folder.
    pub fn is_editor(self) -> bool {
        matches!(self, Self::Cursor | Self::Vscode)
    }

    /// The folder that it works in. A path would lead a copy of the project, or a git worktree, to change the original.
    pub fn workspace(self) -> &'static str {
        if self.is_editor() {
            "${workspaceFolder}"
        } else {
            "."
        }
    }

    /// What the user must do before it starts a project's server.
    pub fn next_step(self) -> &'static str {
        match self {
            Self::Claude => "Start `claude` here, and approve the server \"sandbox\" when it asks.",
            Self::Codex => {
                "Start `codex` here, and trust the folder when it asks: until then it ignores this file."
            }
            Self::Cursor => {
                "Open this folder in Cursor, and enable \"sandbox\" among the MCP servers in its settings."
            }
            Self::Vscode => {
                "Open this folder in VS Code, trust it, and start \"sandbox\" from \"MCP: List Servers\"."
            }
            Self::Gemini => {
                "Start `gemini` here, and trust the folder when it asks: until then it starts no server."
            }
        }
    }
}
